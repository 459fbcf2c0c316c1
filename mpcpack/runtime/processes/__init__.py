"""The caller's side of a job: the fork server, the ranks' handles and their supervisor."""
