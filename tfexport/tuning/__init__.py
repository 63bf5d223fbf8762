"""`tune`: finding the best build by measuring candidates on this machine."""
