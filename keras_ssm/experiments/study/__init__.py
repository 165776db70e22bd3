"""The study: EigenSSM against its rivals, and how far the rate of each optimizer may be off."""
