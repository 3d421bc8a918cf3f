"""TCP connects, retransmits and dropped packets."""
