"""aten names, their signatures, and which of them FlagGems implements, all without torch."""
