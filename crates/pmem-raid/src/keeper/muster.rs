//! Reading all members' superblocks side by side, without waiting long for a replica.

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::replace;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bdev::IoError;
use futures_lite::future::or;

use super::leasing::{self, side_by_side};
use super::{examine, join};
use crate::clock::now;
use crate::desk::ports::Ports;
use crate::format::superblock::Label;
use crate::geometry::bit;
use crate::member::Device;
use crate::shared::{Listed, Standing, is_outage};
use crate::{ArrayOptions, Error, Member};

/// How long replicas are waited for while too few have answered for a start, and after that.
const NEEDED: Duration = Duration::from_secs(3);
const SPARED: Duration = Duration::from_millis(50);

/// Between attempts at one that is out of reach.
const RETRY: Duration = Duration::from_millis(10);

/// The members and then the spares, each with its label if it has one.
pub(super) type Found = Vec<(Listed, Option<Label>)>;

struct Muster {
    /// The end of the wait for replicas that are needed.
    end: Instant,
    /// There is none until the members are known to be replicas.
    deadline: Cell<Option<Instant>>,
    labels: Cell<usize>,
    is_enough: Cell<bool>,
}

/// One that is remote and has not answered is [away](Standing::Away).
pub(super) async fn muster(
    ports: &Ports,
    options: &ArrayOptions,
    members: &[Member],
) -> Result<Found, Error> {
    // Guests are paused while an array resumes.
    let end = now() + if options.resumes { NEEDED / 3 } else { NEEDED };
    let deadline = Cell::new(options.quorum.map(|_| end));
    let muster = Muster { end, deadline, labels: 0.into(), is_enough: false.into() };
    let members = members.iter().chain(&options.spares);
    let mut all = pin!(side_by_side(members.map(|member| muster.inspect(ports, member))));
    let found = poll_fn(|cx| {
        let (deadline, found) = (muster.deadline.get(), all.as_mut().poll(cx));
        if muster.deadline.get() != deadline {
            cx.waker().wake_by_ref();
        }
        found
    });
    found.await.into_iter().collect()
}

impl Muster {
    async fn inspect(
        &self,
        ports: &Ports,
        member: &Member,
    ) -> Result<(Listed, Option<Label>), Error> {
        let listed =
            |device, standing, note| Listed { name: member.name().into(), device, standing, note };
        let device = match member.device() {
            Ok(device) => device,
            Err(why) => return Ok((listed(None, Standing::Missing, why), None)),
        };
        join::check_writable(&device)?;
        let (mut ports, mut timer) = (ports.sibling().for_replicas(true), ports.new_timer());
        let patience = async {
            poll_fn(|_| match self.deadline.get().filter(|_| device.is_remote) {
                Some(_) if self.is_enough.get() && !device.bdev.is_reachable() => Poll::Ready(()),
                Some(deadline) => timer.poll_until(deadline),
                None => Poll::Pending,
            })
            .await;
            None
        };
        let answer = or(self.ask(&mut ports, &device), patience).await;
        ports.abandon(bit(0));
        Ok(match answer {
            Some(Ok(label)) => {
                label.iter().for_each(|label| self.count(label));
                (listed(Some(device), Standing::Foreign, String::new()), label)
            }
            Some(Err(Error::Member { cause, .. })) => {
                let why = format!("its superblock cannot be read: {cause}");
                match device.is_remote {
                    true => (listed(Some(device), Standing::Away(None), why), None),
                    false => (listed(None, Standing::Missing, why), None),
                }
            }
            Some(Err(error)) => return Err(error),
            None => (listed(Some(device), Standing::Away(None), "it does not answer".into()), None),
        })
    }

    /// A replica that is out of reach is tried until the deadline, and any other member once.
    async fn ask(
        &self,
        ports: &mut Ports,
        device: &Arc<Device>,
    ) -> Option<Result<Option<Label>, Error>> {
        let mut was_fenced = false;
        loop {
            match examine::label(ports, device).await {
                Err(Error::Member { cause, .. })
                    if device.is_remote && is_outage(cause) && self.deadline.get().is_some() =>
                {
                    ports.new_timer().sleep(RETRY).await;
                }
                // An earlier run of the array has left it so.
                Err(Error::Member { cause: IoError::Fenced, .. })
                    if !replace(&mut was_fenced, true) =>
                {
                    leasing::release(device, ports.new_timer()).await;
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
        let deadline = if is_enough { now() + SPARED } else { self.end };
        self.deadline.set(Some(self.deadline.get().map_or(deadline, |it| it.min(deadline))));
    }
}
