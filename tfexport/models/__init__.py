"""The models that artifacts are made from and checked against. Each family is a folder."""
