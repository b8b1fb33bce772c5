//! A layer that misbehaves on demand, for testing what is stacked on it.

use std::sync::Arc;
use std::task::Waker;
use std::{fmt, io, mem};

use parking_lot::{Mutex, MutexGuard};

use crate::{Bdev, Channel, Extent, Info, IoError, Opening, Request};

/// What [`Faulty`] does to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Fails the request, and the base never sees it.
    Fail(IoError),
    /// Holds the request back until the rule is replaced, and then judges it again.
    Hold,
    /// Holds the request back for this many polls, so that later requests overtake it.
    Delay(u32),
}

type Rule = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

#[derive(Default)]
struct Script {
    rule: Option<Rule>,
    /// Counts the rules there have been.
    generation: u64,
    /// The wakers of channels that hold requests under this rule.
    holders: Vec<Waker>,
}

#[derive(Default)]
struct SharedScript(Mutex<Script>);

impl SharedScript {
    fn lock(&self) -> MutexGuard<'_, Script> {
        self.0.lock()
    }
}

/// A device that passes requests on to its base, except where its rule says otherwise.
pub struct Faulty {
    base: Arc<dyn Bdev>,
    script: Arc<SharedScript>,
}

impl Faulty {
    /// A layer with no faults yet.
    pub fn new(base: Arc<dyn Bdev>) -> Self {
        Self { base, script: Arc::default() }
    }

    /// Has `rule` judge every request from now on, on every channel, held ones included.
    pub fn set_rule(&self, rule: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        let mut script = self.script.lock();
        script.rule = Some(Box::new(rule));
        script.generation += 1;
        script.holders.drain(..).for_each(Waker::wake);
    }

    /// Ends all faults, and lets held requests go.
    pub fn heal(&self) {
        self.set_rule(|_| None);
    }
}

impl Bdev for Faulty {
    fn info(&self) -> Info {
        self.base.info()
    }

    fn extent(&self, offset: u64) -> Extent {
        self.base.extent(offset)
    }

    fn ciphertext(&self) -> Option<Arc<dyn Bdev>> {
        self.base.ciphertext()
    }

    fn base(&self) -> Option<&dyn Bdev> {
        Some(&*self.base)
    }

    fn offset_in_base(&self) -> Option<u64> {
        Some(0)
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(FaultyChannel {
            base: self.base.open(opening)?,
            script: self.script.clone(),
            waker: opening.waker().clone(),
            held: Vec::new(),
            delayed: Vec::new(),
            failed: Vec::new(),
        }))
    }
}

impl fmt::Debug for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faulty").field("base", &self.base).finish_non_exhaustive()
    }
}

struct FaultyChannel {
    base: Box<dyn Channel>,
    script: Arc<SharedScript>,
    waker: Waker,
    /// Held requests, each with the generation of the rule that holds it.
    held: Vec<(u64, Request)>,
    /// Delayed requests, each with the polls that it still has to wait.
    delayed: Vec<(u32, Request)>,
    failed: Vec<Request>,
}

impl Channel for FaultyChannel {
    fn submit(&mut self, mut request: Request) {
        let mut script = self.script.lock();
        match script.rule.as_mut().and_then(|rule| rule(&request)) {
            None => {
                drop(script);
                self.base.submit(request);
            }
            Some(Fault::Fail(error)) => {
                request.set_result(Err(error));
                self.failed.push(request);
            }
            Some(Fault::Hold) => {
                script.holders.push(self.waker.clone());
                self.held.push((script.generation, request));
            }
            Some(Fault::Delay(polls)) => self.delayed.push((polls, request)),
        }
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        let current = self.script.lock().generation;
        if self.held.iter().any(|(generation, _)| *generation != current) {
            for (generation, request) in mem::take(&mut self.held) {
                if generation == current {
                    self.held.push((generation, request));
                } else {
                    self.submit(request);
                }
            }
        }
        for (_, request) in self.delayed.extract_if(.., |(polls, _)| *polls == 0) {
            self.base.submit(request);
        }
        for (polls, _) in &mut self.delayed {
            *polls -= 1;
            self.waker.wake_by_ref();
        }
        done.append(&mut self.failed);
        self.base.poll(done);
    }

    fn hurry(&mut self) {
        self.base.hurry();
    }
}
