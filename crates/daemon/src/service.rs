//! What a service manager is told, if one has asked to be (`sd_notify(3)`).

use sd_notify::NotifyState;

pub(super) fn is_managed() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some_and(|socket| !socket.is_empty())
}

pub(super) fn ready() {
    tell(NotifyState::Ready);
}

pub(super) fn stopping() {
    tell(NotifyState::Stopping);
}

pub(super) fn moved_to(pid: u32) {
    tell(NotifyState::MainPid(pid));
}

fn tell(state: NotifyState) {
    if is_managed()
        && let Err(error) = sd_notify::notify(&[state])
    {
        tracing::warn!("cannot reach the service manager: {error}");
    }
}
