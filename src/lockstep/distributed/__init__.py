"""How ranks find each other, talk, and notice a stall."""
