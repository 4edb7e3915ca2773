"""Layout Apply: attention masks that confine each prompt to its region."""
