//! An array's own task, which does all that no request asks for.
//!
//! It assembles or creates the array and recovers it. From then on its three parts run side by
//! side: one [commits](scribe), one finishes the transactions of dropped channels, and one takes
//! in members and [sweeps](sweep) over the rows.

mod assemble;
mod create;
mod elect;
mod examine;
mod join;
mod recover;
mod scribe;
pub(crate) mod sweep;

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use bdev::Opening;
use executor::Local;
use futures_lite::future::{or, yield_now};

use crate::desk::Desk;
use crate::desk::ports::Ports;
use crate::shared::{Shared, State, Viewer};
use crate::{ArrayOptions, Error, Member};
use assemble::Assembled;
pub(crate) use join::check_redundant;
use sweep::Sweeper;

const DEPTH: usize = 16;

/// The rows that a sweep takes at a time: 1 MiB of each member.
const SWEEP_ROWS: usize = 256;

/// Calls `ready` once the array is open or cannot be, and ends once it is closed.
pub(crate) async fn keep(
    local: Local,
    options: ArrayOptions,
    members: Vec<Member>,
    ready: impl FnOnce(Result<Arc<Shared>, Error>),
) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let ports = Ports::new(&Opening::new(&local, &waker, DEPTH));
    let set_up = async {
        let Assembled { table, roster, is_new } =
            assemble::assemble(&mut ports.sibling(), &options, &members).await?;
        let state =
            State { is_new, ..State::new(table, roster, options.rebuild_rate, waker.clone()) };
        let shared = Shared::new(&options.name, options.atomic_sectors, state)?;
        let (viewer, lane_rows) = (Viewer::new(&shared, None), shared.geometry.lane_rows);
        let desk = |rows| Desk::new(&viewer, ports.sibling(), rows);
        let rows = SWEEP_ROWS.min(4 * lane_rows);
        Ok((scribe::Scribe::new(&shared, ports.sibling())?, desk(lane_rows)?, desk(rows)?))
    };
    let (scribe, orphanage, mut desk) = match set_up.await {
        Ok(parts) => parts,
        Err(error) => return ready(Err(error)),
    };
    drop((members, options));
    let main = async {
        match start(&mut desk).await {
            Ok(()) => ready(Ok(desk.shared.clone())),
            Err(error) => return ready(Err(error)),
        }
        chores(&local, &mut desk).await;
        // If this fails, the next start recovers.
        let _ = close(&mut desk).await;
    };
    or(or(main, recover::finish_orphans(orphanage)), scribe.serve()).await;
}

async fn start(desk: &mut Desk) -> Result<(), Error> {
    recover::recover(desk).await?;
    join::admit(desk).await
}

async fn chores(local: &Local, desk: &mut Desk) {
    let (shared, mut sweeper) = (desk.shared.clone(), Sweeper::default());
    while !shared.state().closing {
        let addition = shared.state().additions.pop_front();
        if let Some(addition) = addition {
            // The one who asked may have stopped waiting.
            let _ = addition.reply.send(join::add(desk, &addition.member, addition.force).await);
        }
        let seen = shared.until(|state| Some((state.gate, state.rate))).await;
        // An array that has stopped does nothing more, and says so itself.
        let pause = match join::admit(desk).await {
            Ok(()) => sweeper.step(desk).await,
            Err(_) => None,
        };
        desk.follow();
        let rest = async {
            match pause {
                Some(pause) => local.sleep(pause).await,
                None => pending().await,
            }
        };
        let news = shared.until(|state| {
            let is_news = (state.gate, state.rate) != seen || !state.additions.is_empty();
            (is_news || state.closing).then_some(())
        });
        or(rest, news).await;
        yield_now().await;
    }
    sweeper.save(desk).await;
}

/// Leaves nothing in the logs, so that the next start has nothing to do.
async fn close(desk: &mut Desk) -> Result<(), Error> {
    join::quiesce(&desk.shared).await;
    desk.follow();
    if desk.viewer.view.is_dormant || desk.shared.replays_writes() {
        return Ok(());
    }
    desk.flush().await;
    match desk.shared.locks.lanes_used() {
        0 => Ok(()),
        used => recover::clear_logs(desk, 0..used).await,
    }
}
