//! Reading all members' superblocks concurrently, without waiting long for a replica.

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::replace;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bdev::IoError;
use futures_lite::future::or;

use super::leasing::{self, join_all};
use super::{examine, hot_add};
use crate::clock::now;
use crate::format::superblock::Label;
use crate::geometry::bit;
use crate::member::Device;
use crate::shared::{ListedMember, MemberRole, is_outage};
use crate::stripe::member_io::MemberChannels;
use crate::{ArrayOptions, Error, Member};

/// How long replicas are waited for while too few have answered for a start.
const NEEDED_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the remaining replicas are waited for once enough have answered.
const SPARE_TIMEOUT: Duration = Duration::from_millis(50);

/// The pause between attempts to read a replica that is out of reach.
const RETRY: Duration = Duration::from_millis(10);

/// The members and then the spares, each with its label if it has one.
pub(super) type Found = Vec<(ListedMember, Option<Label>)>;

struct Scan {
    /// The end of the wait for replicas that are needed.
    end: Instant,
    /// The end of the wait for remote members, or `None` until they are known to be replicas.
    deadline: Cell<Option<Instant>>,
    labels: Cell<usize>,
    is_enough: Cell<bool>,
}

/// Reads every device's label. A remote device that has not answered is [away](MemberRole::Away).
pub(super) async fn scan(
    channels: &MemberChannels,
    options: &ArrayOptions,
    members: &[Member],
) -> Result<Found, Error> {
    // Guests are paused while an array resumes.
    let end = now() + if options.resumes { NEEDED_TIMEOUT / 3 } else { NEEDED_TIMEOUT };
    let deadline = Cell::new(options.quorum.map(|_| end));
    let scan = Scan { end, deadline, labels: 0.into(), is_enough: false.into() };
    let members = members.iter().chain(&options.spares);
    let mut all = pin!(join_all(members.map(|member| scan.inspect(channels, member))));
    let found = poll_fn(|cx| {
        let (deadline, found) = (scan.deadline.get(), all.as_mut().poll(cx));
        if scan.deadline.get() != deadline {
            cx.waker().wake_by_ref();
        }
        found
    });
    found.await.into_iter().collect()
}

impl Scan {
    async fn inspect(
        &self,
        channels: &MemberChannels,
        member: &Member,
    ) -> Result<(ListedMember, Option<Label>), Error> {
        let listed =
            |device, role, note| ListedMember { name: member.name().into(), device, role, note };
        let device = match member.device() {
            Ok(device) => device,
            Err(why) => return Ok((listed(None, MemberRole::Missing, why), None)),
        };
        hot_add::check_writable(&device)?;
        let (mut channels, mut timer) =
            (channels.sibling().for_replicas(true), channels.new_timer());
        let timeout = async {
            poll_fn(|_| match self.deadline.get().filter(|_| device.is_remote) {
                Some(_) if self.is_enough.get() && !device.bdev.is_reachable() => Poll::Ready(()),
                Some(deadline) => timer.poll_until(deadline),
                None => Poll::Pending,
            })
            .await;
            None
        };
        let answer = or(self.read_label(&mut channels, &device), timeout).await;
        channels.abandon(bit(0));
        Ok(match answer {
            Some(Ok(label)) => {
                label.iter().for_each(|label| self.count(label));
                (listed(Some(device), MemberRole::Foreign, String::new()), label)
            }
            Some(Err(Error::Member { cause, .. })) => {
                let why = format!("its superblock cannot be read: {cause}");
                match device.is_remote {
                    true => (listed(Some(device), MemberRole::Away(None), why), None),
                    false => (listed(None, MemberRole::Missing, why), None),
                }
            }
            Some(Err(error)) => return Err(error),
            None => {
                (listed(Some(device), MemberRole::Away(None), "it does not answer".into()), None)
            }
        })
    }

    /// A replica that is out of reach is tried until the deadline, and any other member once.
    async fn read_label(
        &self,
        channels: &mut MemberChannels,
        device: &Arc<Device>,
    ) -> Option<Result<Option<Label>, Error>> {
        let mut was_fenced = false;
        loop {
            match examine::label(channels, device).await {
                Err(Error::Member { cause, .. })
                    if device.is_remote && is_outage(cause) && self.deadline.get().is_some() =>
                {
                    channels.new_timer().sleep(RETRY).await;
                }
                // An earlier run of the array has left the device fenced.
                Err(Error::Member { cause: IoError::Fenced, .. })
                    if !replace(&mut was_fenced, true) =>
                {
                    leasing::release(device, channels.new_timer()).await;
                }
                answer => return Some(answer.map(Result::ok)),
            }
        }
    }

    fn count(&self, label: &Label) {
        let Some(quorum) = label.table.quorum else { return };
        self.labels.set(self.labels.get() + 1);
        let is_enough = self.labels.get() + quorum > label.table.slots.len();
        self.is_enough.set(is_enough);
        let deadline = if is_enough { now() + SPARE_TIMEOUT } else { self.end };
        self.deadline.set(Some(self.deadline.get().map_or(deadline, |it| it.min(deadline))));
    }
}
