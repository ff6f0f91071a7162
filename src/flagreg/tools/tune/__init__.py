"""`flagreg tune`: finds the ops that slow a program down."""
