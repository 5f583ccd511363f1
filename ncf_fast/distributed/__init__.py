"""Commands under torchrun: `replicated` copies the tables to every rank, `sharded` divides them."""
