"""The informers that all reconcilers share, and the slim records that they keep."""
