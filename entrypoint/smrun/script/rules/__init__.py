"""The rules of `smrun check`, one module a subject. `findings.RULES` lists them."""
