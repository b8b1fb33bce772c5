//! `switch_fdb`: the addresses that switches know.

use crate::section;
use control_api::ChangeError;
use control_api::methods::switch::{FdbEntry, FdbParams};
use std::time::Instant;

use engine::Engine;
use engine::topology::Name;

pub(super) fn list(engine: &Engine, params: FdbParams) -> Result<Vec<FdbEntry>, ChangeError> {
    let FdbParams { switch, flush } = params;
    let only =
        switch.map(|name| Name::new(&name)).transpose()?.map(|name| section::SWITCH.id(&name));
    let declared = engine.declared();
    only.iter().try_for_each(|id| declared.topology.find(id).map(drop))?;
    let ids = declared.topology.section(section::SWITCH).map(|(id, _)| id);
    let switches: Vec<_> = (ids.filter(|id| only.as_ref().is_none_or(|only| only == *id)))
        .filter_map(|id| {
            Some((id.name.clone(), engine.instance(id)?.downcast::<super::OpenSwitch>()?.0.clone()))
        })
        .collect();

    let mut entries = Vec::new();
    for (name, switch) in switches {
        if flush {
            switch.flush();
        }
        entries.extend(switch.fdb(Instant::now()).into_iter().map(|entry| FdbEntry {
            switch: name.as_str().to_owned(),
            port: entry.port,
            vlan: entry.vlan,
            mac: entry.mac.to_string(),
            is_static: entry.age.is_none(),
            age_seconds: entry.age.map(|age| age.as_secs()),
        }));
    }
    Ok(entries)
}
