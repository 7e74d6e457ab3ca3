name: next_token
