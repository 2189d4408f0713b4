"""Turns a traced graph into ORT sessions behind autograd. Each folder is one stage."""
