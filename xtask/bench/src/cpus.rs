//! Which CPUs the back end and the load get.

use std::sync::Barrier;
use std::thread;

use anyhow::{Context, Result};

/// The affinity mask, with the back end's CPU first and the client's last.
#[derive(Clone)]
pub(super) struct Cpus(Vec<usize>);

impl Cpus {
    /// By default the back end has the last of `allowed`, and the client the first.
    pub(super) fn new(
        allowed: &[usize],
        backend: Option<usize>,
        client: Option<usize>,
    ) -> Result<Self> {
        let besides =
            |taken: Option<usize>| allowed.iter().copied().filter(move |&cpu| Some(cpu) != taken);
        let backend = backend.or(besides(client).next_back());
        let (backend, client) = backend
            .zip(client.or(besides(backend).next()))
            .filter(|(a, b)| a != b && allowed.contains(a) && allowed.contains(b))
            .with_context(|| {
                format!("back end and client each need a CPU of their own from {allowed:?}")
            })?;
        let others = besides(Some(backend)).rev().filter(|&cpu| cpu != client);
        Ok(Self([backend].into_iter().chain(others).chain([client]).collect()))
    }

    pub(super) fn all(&self) -> &[usize] {
        &self.0
    }

    /// Up to `most` cores for the back end, each with another CPU for its load.
    pub(super) fn paired(&self, most: usize) -> Vec<Lane> {
        let pairs = self.0.iter().zip(self.0.iter().rev()).take(most.min(self.0.len() / 2));
        pairs.map(|(&core, &client)| Lane { core, client }).collect()
    }
}

/// A core of the back end, and the CPU that keeps it busy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Lane {
    pub(super) core: usize,
    pub(super) client: usize,
}

/// Runs each job at the same time on its CPU, and adds up the rates that they return.
pub(super) fn total_rate<T: Send>(
    jobs: impl IntoIterator<Item = (usize, T)>,
    run: impl Fn(T) -> Result<f64> + Sync,
) -> Result<f64> {
    let jobs: Vec<_> = jobs.into_iter().collect();
    let start = Barrier::new(jobs.len());
    let run = |(cpu, job)| {
        start.wait();
        rig::cpu::run_on(cpu, || run(job))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = jobs.into_iter().map(|job| scope.spawn(|| run(job))).collect();
        threads.into_iter().map(|thread| thread.join().ok().context("a load panicked")?).sum()
    })
}

/// Gives each lane's client the items of that lane: the `n`th item is lane `n`'s, round and round.
pub(super) fn deal<T>(lanes: &[Lane], items: impl IntoIterator<Item = T>) -> Vec<(usize, Vec<T>)> {
    let mut hands: Vec<_> = lanes.iter().map(|lane| (lane.client, Vec::new())).collect();
    items.into_iter().enumerate().for_each(|(n, item)| hands[n % lanes.len()].1.push(item));
    hands.retain(|(_, hand)| !hand.is_empty());
    hands
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cpu_is_in_two_lanes_and_the_chosen_ones_come_first() {
        let cpus = Cpus::new(&[2, 3, 5, 8, 9], Some(3), None).unwrap();
        assert_eq!(cpus.paired(12), [Lane { core: 3, client: 2 }, Lane { core: 9, client: 5 }]);
        assert_eq!(cpus.paired(1).len(), 1);
        assert_eq!(deal(&cpus.paired(2), 0..3), [(2, vec![0, 2]), (5, vec![1])]);
        assert_eq!(deal(&cpus.paired(2), 0..1), [(2, vec![0])]);
    }

    #[test]
    fn one_cpu_is_not_enough() {
        assert!(Cpus::new(&[4], None, None).is_err());
        assert!(Cpus::new(&[4, 5], Some(6), None).is_err());
    }
}
