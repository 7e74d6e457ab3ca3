"""NeMo Automodel's recipes. `recipe.translate` reads one."""
