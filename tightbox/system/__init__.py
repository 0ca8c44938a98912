"""Linux plumbing with no policy: system calls, netlink, and channels between processes."""
