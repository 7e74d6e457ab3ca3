name: dpo
