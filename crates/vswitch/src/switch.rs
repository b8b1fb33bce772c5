//! A switch, as its operator sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::MAX_PORTS;
use crate::fdb::{Fdb, LearnPolicy};
use crate::limit::Limits;
use crate::port::Queues;
use crate::table::{PortEntry, PortId, Table};
use crate::{ConfigError, MacAddr, Port, PortConfig, SavedMacs, SwitchConfig};

/// A new switch's clock starts here, so that it can restore addresses that are older than itself.
const CLOCK_START: Duration = Duration::from_secs(1 << 24);

/// An address that a switch knows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FdbEntry {
    /// The MAC address.
    pub mac: MacAddr,
    /// The address's VLAN, with 0 for the default network. `None` for a static address on a trunk,
    /// which is in all of the trunk's VLANs.
    pub vlan: Option<u16>,
    /// The name of the port that has the address.
    pub port: String,
    /// How long the address has been silent. `None` if it is static.
    pub age: Option<Duration>,
}

/// A learning Ethernet switch. Clones are the same switch.
#[derive(Clone, Debug)]
pub struct Switch(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// The current table's generation, for cores to check without the lock.
    generation: AtomicU64,
    started: Instant,
    /// Second 0 of the switch's clock.
    epoch: Instant,
    table: Mutex<Arc<Table>>,
    /// Held throughout a change, so that `table` is held only briefly.
    config: Mutex<SwitchConfig>,
}

impl Switch {
    /// A switch with no ports.
    pub fn new(config: SwitchConfig) -> Result<Self, ConfigError> {
        let started = Instant::now();
        let switch = Self(Arc::new(Shared {
            generation: 0.into(),
            started,
            epoch: started.checked_sub(CLOCK_START).unwrap_or(started),
            table: Arc::new(Table::new(Fdb::new(0))).into(),
            config: SwitchConfig::new().max_macs(0).into(),
        }));
        switch.configure(config).map(|()| switch)
    }

    /// Changes the switch's own settings.
    pub fn configure(&self, config: SwitchConfig) -> Result<(), ConfigError> {
        config.check()?;
        self.change(|table, current| {
            if config.max_macs != current.max_macs {
                table.fdb = Arc::new(Fdb::new(config.max_macs));
            }
            table.ageing = u32::try_from(config.ageing.as_secs()).unwrap_or(u32::MAX);
            table.is_hub = config.is_hub;
            *current = config;
            Ok(())
        })
    }

    /// Adds a port, which stays until it is dropped.
    pub fn add_port(&self, name: &str, config: PortConfig) -> Result<Port, ConfigError> {
        let queues = Arc::new(Queues::new());
        let id = self.change(|table, _| {
            if table.entries().any(|port| *port.name == *name) {
                return Err(ConfigError::NameTaken(name.into()));
            }
            let index = table.ports.iter().position(Option::is_none).unwrap_or(table.ports.len());
            let id = PortId::try_from(index).ok().filter(|_| index < MAX_PORTS);
            let id = id.ok_or(ConfigError::TooManyPorts)?;
            check_port(table, id, &config)?;
            table.ports.resize(table.ports.len().max(index + 1), None);
            table.ports[index] = Some(PortEntry {
                id,
                name: name.into(),
                vlans: config.vlans(),
                queues: queues.clone(),
                limits: Arc::new(Limits::new(&config, self.0.started)),
                config: Arc::new(config),
                mirrors: Vec::new(),
                captures: Vec::new(),
            });
            Ok(id)
        })?;
        Ok(Port::new(self.clone(), id, queues))
    }

    /// The static addresses and those learned, by port, VLAN and address.
    pub fn fdb(&self, now: Instant) -> Vec<FdbEntry> {
        let (table, now) = (self.table(), self.second(now));
        let mut entries = Vec::new();
        for port in table.entries().filter(|port| !port.config.is_mirror()) {
            let mut vlans = port.vlans.carried();
            let vlan = vlans.next().filter(|_| vlans.next().is_none());
            let entry = |&mac| FdbEntry { mac, vlan, port: port.name.to_string(), age: None };
            entries.extend(port.config.macs.iter().map(entry));
        }
        for (key, seen) in table.fdb.entries() {
            let (mac, vlan, age) = (key.mac(), key.vlan(), now.saturating_sub(seen.second()));
            if let Some(port) = table.port(seen.port())
                && age <= table.ageing
                && table.owner(mac, vlan).is_none()
            {
                let (port, age) = (port.name.to_string(), Some(Duration::from_secs(age.into())));
                entries.push(FdbEntry { mac, vlan: Some(vlan), port, age });
            }
        }
        entries.sort_by(|a, b| {
            (&a.port, a.vlan, a.mac.octets()).cmp(&(&b.port, b.vlan, b.mac.octets()))
        });
        entries
    }

    /// How many learned addresses have not aged.
    pub fn learned(&self, now: Instant) -> usize {
        let table = self.table();
        let oldest = self.second(now).saturating_sub(table.ageing);
        table.fdb.entries().iter().filter(|(_, seen)| seen.second() >= oldest).count()
    }

    /// The learned addresses and their ages, for a switch in another process to restore.
    pub fn save_macs(&self, now: Instant) -> SavedMacs {
        let (table, now) = (self.table(), self.second(now));
        let name = |id| Some(table.port(id)?.name.to_string());
        table.fdb.save((now.saturating_sub(table.ageing), now), name)
    }

    /// Learns the `saved` addresses at the ports of the same names, as far as their settings allow.
    pub fn restore_macs(&self, saved: &SavedMacs, now: Instant) {
        let _changing = self.0.config.lock();
        let (table, now) = (self.table(), self.second(now));
        let (generation, oldest) = (table.generation, now.saturating_sub(table.ageing));
        for port in table.entries() {
            let Some(macs) = saved.0.get(&*port.name) else { continue };
            let policy = LearnPolicy { generation, max_macs: port.config.max_macs, oldest };
            table.fdb.restore(macs, (port.id, now), &policy, |key| table.may_learn(port, key));
        }
    }

    /// Forgets every learned address.
    pub fn flush(&self) {
        let _changing = self.0.config.lock();
        let table = self.table();
        table.fdb.reconfigure(table.generation, table.ports.len(), |_, _| true);
    }

    pub(crate) fn configure_port(&self, id: PortId, config: PortConfig) -> Result<(), ConfigError> {
        self.change(|table, _| {
            check_port(table, id, &config)?;
            if let Some(port) = &mut table.ports[usize::from(id)] {
                let rates = |c: &PortConfig| (c.frame_rate, c.byte_rate, c.flood_rate);
                if rates(&config) != rates(&port.config) {
                    port.limits = Arc::new(Limits::new(&config, self.0.started));
                }
                (port.vlans, port.config) = (config.vlans(), Arc::new(config));
            }
            Ok(())
        })
    }

    /// Changes or removes a port, if `queues` still are those at `id`.
    pub(crate) fn edit_port(
        &self,
        id: PortId,
        queues: &Arc<Queues>,
        edit: impl FnOnce(&mut Option<PortEntry>),
    ) {
        let Ok(()) = self.change::<_, std::convert::Infallible>(|table, _| {
            let place = &mut table.ports[usize::from(id)];
            if place.as_ref().is_some_and(|port| Arc::ptr_eq(&port.queues, queues)) {
                edit(place);
            }
            Ok(())
        });
    }

    fn change<T, E>(
        &self,
        edit: impl FnOnce(&mut Table, &mut SwitchConfig) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut config = self.0.config.lock();
        let old = self.table();
        let mut table = Table::clone(&old);
        let result = edit(&mut table, &mut config)?;
        table.generation += 1;
        table.derive();
        table.fdb.reconfigure(table.generation, table.ports.len(), |key, id| {
            let (Some(port), Some(before)) = (table.port(id), old.port(id)) else { return true };
            port.config.max_macs < before.config.max_macs || !table.may_learn(port, key)
        });
        let generation = table.generation;
        *self.0.table.lock() = Arc::new(table);
        self.0.generation.store(generation, Ordering::Release);
        Ok(result)
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.0.generation.load(Ordering::Acquire)
    }

    pub(crate) fn table(&self) -> Arc<Table> {
        self.0.table.lock().clone()
    }

    /// The time on the switch's clock, in seconds.
    #[inline]
    pub(crate) fn second(&self, now: Instant) -> u32 {
        u32::try_from(now.saturating_duration_since(self.0.epoch).as_secs()).unwrap_or(u32::MAX)
    }
}

fn check_port(table: &Table, id: PortId, config: &PortConfig) -> Result<(), ConfigError> {
    config.check()?;
    let mut others = table.entries().filter(|other| other.id != id);
    let clash = others.find_map(|other| Some((config.clash(&other.config)?, other)));
    clash.map_or(Ok(()), |(mac, other)| {
        Err(ConfigError::MacTaken { mac, port: other.name.to_string() })
    })
}
