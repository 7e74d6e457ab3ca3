name: online_dpo
