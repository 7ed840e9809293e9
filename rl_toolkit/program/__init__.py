"""The intermediate representation: primitive operations, and pure programs made of them."""
