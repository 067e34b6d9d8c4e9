"""`doctor`. The checks run in worker processes, so that one which hangs or crashes is a finding too."""
