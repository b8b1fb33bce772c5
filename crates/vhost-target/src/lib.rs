//! Serves virtual machines their disks over vhost-user.
