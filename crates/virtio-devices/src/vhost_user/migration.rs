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

use crate::device::Device;
use crate::disk::GuestDisk;
use crate::disk::departure::Departure;
use crate::disk::record::{self, FINGERPRINT_WORDS, Fact, Record};
use crate::report::Report;
use queue_runtime::DeviceHandle;

pub(super) struct MigrationState {
    device: Arc<dyn Device>,
    report: Arc<Report>,
    handle: Arc<DeviceHandle>,
    local: Local,
    pub(super) is_here: bool,
    /// The guest was here under the process that has handed its device over.
    pub(super) was_here: bool,
    /// The guest has been on this host since it last reset the device.
    is_known: bool,
    /// The in-flight log has nothing more to tell, since it has been read or is ours.
    is_restored: bool,
    /// A token has been found since the rings last stopped.
    has_token: bool,
    /// Some disk may be waiting for its check to start.
    is_check_due: bool,
    /// The fingerprints that were left in the rings when the guest was paused, and not migrated.
    paused_with: Vec<Record>,
    /// The identities of the guest's disks that are absent, such as a LUN whose bdev has failed.
    absent: Vec<Record>,
}

impl MigrationState {
    pub(super) fn new(
        device: Arc<dyn Device>,
        report: Arc<Report>,
        handle: Arc<DeviceHandle>,
        local: Local,
    ) -> Self {
        device.disks().iter().for_each(GuestDisk::forget_guest);
        Self {
            device,
            report,
            handle,
            local,
            is_here: false,
            was_here: false,
            is_known: false,
            is_restored: false,
            has_token: false,
            is_check_due: false,
            paused_with: Vec::new(),
            absent: Vec::new(),
        }
    }

    /// Asks for the disks' locks, and has the disks checked. Requests stay in their rings meanwhile.
    pub(super) fn arrive(&mut self) {
        self.is_restored = true;
        if !std::mem::replace(&mut self.is_here, true) {
            for disk in self.device.disks() {
                disk.meter.claim(&*disk.bdev);
                if !self.was_here {
                    disk.drop_stale_cache(&self.local, &self.report);
                }
            }
            self.is_check_due = true;
        }
        if std::mem::take(&mut self.is_check_due) {
            self.device.disks().iter().for_each(|disk| disk.start_check(&self.local, &self.report));
        }
    }

    /// After an upgrade, claims the disks that the old process held, once it has finished with them.
    pub(super) fn resume(&mut self) {
        if self.was_here {
            self.arrive();
            self.was_here = false;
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
        self.paused_with = records.iter().filter(|_| !is_migration).filter_map(as_paused).collect();
        areas.iter().for_each(|area| area.put(&record::encode(&mut records, area.room())));
        if is_migration {
            self.release_disks();
        }
    }

    /// Picks from a ring's token the records that call for a check. No one else has had the disks
    /// of a guest that was only paused.
    pub(super) fn read_token(&mut self, token: &[u64]) -> Vec<Record> {
        let mut records = record::decode(token);
        self.has_token |= !records.is_empty();
        records
            .retain(|record| as_paused(record).is_some_and(|it| !self.paused_with.contains(&it)));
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
    pub(super) fn restore(&mut self, notes: &[u64]) {
        if !std::mem::replace(&mut self.is_restored, true) {
            let mut records = record::decode(notes);
            let is_paused = |it: &mut Record| matches!(it.fact, Fact::Paused(_));
            self.paused_with = records.extract_if(.., is_paused).collect();
            self.absent = self.each(records, |disk, fact| disk.restore(fact, &self.report));
            self.absent.retain(|it| matches!(it.fact, Fact::Identity(_)));
            (self.is_known, self.is_check_due) = (!notes.is_empty(), true);
        }
    }

    /// The driver has reset the device, and knows nothing of its disks any more.
    pub(super) fn reset(&mut self) {
        self.device.disks().iter().for_each(GuestDisk::forget_guest);
        (self.is_known, self.has_token, self.paused_with) = (false, false, Vec::new());
        self.absent.clear();
    }

    /// The front end acts as it does after a reset, which counts unless a token shows otherwise.
    pub(super) fn seems_reset(&mut self) {
        if !self.has_token {
            self.reset();
        }
    }

    /// Brings the log's notes up to date, and then opens the disks that have passed their check or
    /// have just been plugged in.
    pub(super) fn save(&mut self, log: Option<&InflightRegion>) {
        let disks = self.device.disks();
        self.absent.retain(|Record { key, fact }| {
            let Some(disk) = disks.iter().find(|disk| disk.key == *key) else { return true };
            // The guest can see that a disk with another serial number is a new one.
            if matches!(fact, Fact::Identity(had) if had.serial == disk.serial) {
                disk.restore(fact.clone(), &self.report);
            }
            false
        });
        disks.iter().for_each(|disk| disk.watch(self.handle.disks_changed()));
        let passed: Vec<_> = disks.iter().map(GuestDisk::has_passed).collect();
        if let Some(log) = log {
            let mut notes = [records(&disks, GuestDisk::notes), self.absent.clone()].concat();
            log.set_notes(&record::encode(&mut notes, log.notes_room()));
        }
        disks.iter().zip(passed).for_each(|(disk, has_passed)| disk.open_to_guest(has_passed));
    }

    /// The notes for a process that takes over.
    pub(super) fn export(&self) -> Vec<u64> {
        let facts = |disk: &GuestDisk| [disk.notes(), vec![disk.written()]].concat();
        let disks = if self.is_restored { self.device.disks() } else { Vec::new() };
        let notes = [records(&disks, facts), self.absent.clone(), self.paused_with.clone()];
        record::encode(&mut notes.concat(), usize::MAX)
    }

    /// Acts on each record with its disk, and returns those whose disks are not here.
    fn each(&self, mut records: Vec<Record>, act: impl Fn(&GuestDisk, Fact)) -> Vec<Record> {
        let disks: BTreeMap<_, _> =
            self.device.disks().into_iter().map(|it| (it.key, it)).collect();
        records.retain(|it| disks.get(&it.key).map(|disk| act(disk, it.fact.clone())).is_none());
        records
    }

    fn release_disks(&mut self) {
        self.is_here = false;
        for disk in self.device.disks() {
            disk.stop_check();
            disk.meter.drop_claim();
        }
    }
}

impl Drop for MigrationState {
    fn drop(&mut self) {
        self.release_disks();
        self.device.disks().iter().for_each(GuestDisk::forget_guest);
    }
}

fn as_paused(Record { key, fact }: &Record) -> Option<Record> {
    let Fact::Fingerprint(fingerprint) = fact else { return None };
    Some(Record { key: *key, fact: Fact::Paused(fingerprint.id()) })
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
