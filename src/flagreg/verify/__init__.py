"""`flagreg verify`: tests a manifest on a device. Only its workers import torch."""
