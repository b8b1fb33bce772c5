//! A device's disks as a guest arrives and leaves ("Migration").
//!
//! The protocol has no message for either. A guest is here from when a ring first runs. It has left
//! when its VMM stops the last ring while logging, or hangs up. A guest that is only paused or
//! rebooted keeps its disks.
//!
//! A guest is served only the disks that it had. After a restart the in-flight log says which those
//! were, and after a migration or a restore the tokens in its rings do.

use std::collections::BTreeMap;
use std::sync::Arc;

use executor::Local;
use virtq::{InflightRegion, TokenArea};

use crate::cores::Tenant;
use crate::device::Device;
use crate::disk::GuestDisk;
use crate::disk::departure::Departure;
use crate::disk::record::{self, FINGERPRINT_WORDS, Fact, Record};
use crate::report::Report;

pub(super) struct Residence {
    device: Arc<dyn Device>,
    report: Arc<Report>,
    tenant: Arc<Tenant>,
    local: Local,
    pub(super) is_here: bool,
    /// The guest was here under the process that has handed its device over.
    pub(super) was_here: bool,
    /// The guest has been on this host since it last reset the device.
    is_known: bool,
    /// The in-flight log has nothing more to tell, since it has been read or is ours.
    is_recalled: bool,
    /// A token has been found since the rings last stopped.
    has_token: bool,
    /// Some disk may be waiting for its check to start.
    is_check_due: bool,
    /// What was left in the rings when the guest was paused, as opposed to migrated.
    paused_with: Vec<Record>,
}

impl Residence {
    pub(super) fn new(
        device: Arc<dyn Device>,
        report: Arc<Report>,
        tenant: Arc<Tenant>,
        local: Local,
    ) -> Self {
        Self {
            device,
            report,
            tenant,
            local,
            is_here: false,
            was_here: false,
            is_known: false,
            is_recalled: false,
            has_token: false,
            is_check_due: false,
            paused_with: Vec::new(),
        }
    }

    /// Asks for the disks' locks, and has the disks checked. Requests stay in their rings meanwhile.
    pub(super) fn arrive(&mut self) {
        self.is_recalled = true;
        if !std::mem::replace(&mut self.is_here, true) {
            self.device.disks().iter().for_each(|disk| disk.meter.claim(&*disk.bdev));
            self.is_check_due = true;
        }
        if std::mem::take(&mut self.is_check_due) {
            self.device.disks().iter().for_each(|disk| disk.start_check(&self.local, &self.report));
        }
    }

    /// Takes up that process's claims, once it is certain to have no more use for them.
    pub(super) fn resume(&mut self) {
        if std::mem::take(&mut self.was_here) {
            self.arrive();
        }
    }

    /// The last ring has stopped. This leaves the disks' fingerprints in these `areas` of the rings,
    /// as many as fit, and in a migration lets go of the disks.
    pub(super) async fn depart(&mut self, areas: &[TokenArea], is_migration: bool) {
        if !self.is_here {
            return;
        }
        let disks = self.device.disks();
        let words = words_per_disk(areas, disks.len());
        let described: usize = areas.iter().map(|area| area.room() / words).sum();
        let departure =
            Departure { local: self.local.clone(), report: self.report.clone(), is_migration };
        let start = |(nth, disk): (usize, GuestDisk)| {
            (
                disk.key,
                departure.start(disk, (nth < described).then_some(words - FINGERPRINT_WORDS)),
            )
        };
        let mut records = Vec::new();
        for (key, fingerprint) in disks.into_iter().enumerate().map(start).collect::<Vec<_>>() {
            records.extend(fingerprint.await.map(|it| Record { key, fact: Fact::Fingerprint(it) }));
        }
        (self.is_known, self.has_token) = (true, false);
        self.paused_with = if is_migration { Vec::new() } else { records.clone() };
        areas.iter().for_each(|area| area.put(&record::encode(&mut records, area.room())));
        if is_migration {
            self.let_go();
        }
    }

    /// Picks from a ring's token the records that call for a check. No one else has had the disks
    /// of a guest that was only paused.
    pub(super) fn read_token(&mut self, token: &[u64]) -> Vec<Record> {
        let mut records = record::decode(token);
        self.has_token |= !records.is_empty();
        records.retain(|record| !self.paused_with.contains(record));
        records
    }

    /// Takes what [`read_token`](Self::read_token) has picked. No ring is running.
    pub(super) fn receive(&mut self, records: Vec<Record>) {
        self.each(records, |disk, fact| {
            if let Fact::Fingerprint(left) = fact {
                disk.receive(left, self.is_known, &self.report);
            }
        });
        self.is_check_due = true;
    }

    /// Takes the notes of the last process that served the guest, unless it is too late for those.
    pub(super) fn recall(&mut self, notes: &[u64]) {
        if !std::mem::replace(&mut self.is_recalled, true) {
            self.each(record::decode(notes), |disk, fact| disk.recall(fact, &self.report));
            (self.is_known, self.is_check_due) = (!notes.is_empty(), true);
        }
    }

    /// The driver has reset the device, and knows nothing of its disks any more.
    pub(super) fn reset(&mut self) {
        self.device.disks().iter().for_each(GuestDisk::forget_guest);
        (self.is_known, self.has_token, self.paused_with) = (false, false, Vec::new());
    }

    /// The front end acts as it does after a reset, which counts unless a token shows otherwise.
    pub(super) fn seems_reset(&mut self) {
        if !self.has_token {
            self.reset();
        }
    }

    /// Brings the log's notes up to date, and then opens the disks that have passed their check.
    pub(super) fn save(&self, log: Option<&InflightRegion>) {
        let disks = self.device.disks();
        disks.iter().for_each(|disk| disk.watch(self.tenant.disks_changed()));
        let passed: Vec<_> = disks.iter().filter(|disk| disk.has_passed()).collect();
        if let Some(log) = log {
            log.set_notes(&record::encode(
                &mut records(&disks, GuestDisk::notes),
                log.notes_room(),
            ));
        }
        passed.into_iter().for_each(GuestDisk::let_in);
    }

    /// The notes for a process that takes over.
    pub(super) fn export(&self) -> Vec<u64> {
        let facts = |disk: &GuestDisk| [disk.notes(), vec![disk.written()]].concat();
        let disks = if self.is_recalled { self.device.disks() } else { Vec::new() };
        record::encode(&mut records(&disks, facts), usize::MAX)
    }

    /// Passes over the records of disks that are gone.
    fn each(&self, records: Vec<Record>, act: impl Fn(&GuestDisk, Fact)) {
        let disks: BTreeMap<_, _> =
            self.device.disks().into_iter().map(|it| (it.key, it)).collect();
        for Record { key, fact } in records {
            disks.get(&key).into_iter().zip([fact]).for_each(|(disk, fact)| act(disk, fact));
        }
    }

    fn let_go(&mut self) {
        self.is_here = false;
        for disk in self.device.disks() {
            disk.stop_check();
            disk.meter.drop_claim();
        }
    }
}

impl Drop for Residence {
    fn drop(&mut self) {
        self.let_go();
        self.device.disks().iter().for_each(GuestDisk::forget_guest);
    }
}

fn records(disks: &[GuestDisk], facts: impl Fn(&GuestDisk) -> Vec<Fact>) -> Vec<Record> {
    let of = |disk: &GuestDisk| {
        let key = disk.key;
        facts(disk).into_iter().map(move |fact| Record { key, fact })
    };
    disks.iter().flat_map(of).collect()
}

/// The longest fingerprints of which each disk can have one.
fn words_per_disk(areas: &[TokenArea], disks: usize) -> usize {
    let all_fit = |words: &usize| areas.iter().map(|it| it.room() / words).sum::<usize>() >= disks;
    (FINGERPRINT_WORDS..=record::MAX_WORDS).rev().find(all_fit).unwrap_or(FINGERPRINT_WORDS)
}
