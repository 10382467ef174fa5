"""The policy, the reference and the scorer (critic or reward model). Only `families` knows a modality."""
