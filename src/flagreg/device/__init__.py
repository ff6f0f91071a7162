"""The vendor's device: finding and starting it, its patches, graphs and workspaces."""
