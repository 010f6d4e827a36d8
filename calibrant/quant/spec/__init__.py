"""The stored records that the steps hand each other."""
