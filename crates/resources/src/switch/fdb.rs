//! `switch_fdb`: the addresses that switches know.

use crate::section;
use std::time::Instant;

use rpc::{Error, Params};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use engine::Engine;
use engine::topology::Name;

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct FdbParams {
    /// Without one, every switch.
    #[serde(default)]
    pub switch: Option<String>,
    /// Forget the learned addresses first.
    #[serde(default)]
    pub flush: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Entry {
    pub switch: String,
    pub port: String,
    /// 0 is the default network. A static address on a trunk has none, as it is in all.
    pub vlan: Option<u16>,
    pub mac: String,
    #[serde(rename = "static")]
    pub is_static: bool,
    pub age_seconds: Option<u64>,
}

pub(super) fn list(engine: &Engine, params: Params) -> Result<Json, Error> {
    let FdbParams { switch, flush } = params.parse()?;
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
        entries.extend(switch.fdb(Instant::now()).into_iter().map(|entry| Entry {
            switch: name.as_str().to_owned(),
            port: entry.port,
            vlan: entry.vlan,
            mac: entry.mac.to_string(),
            is_static: entry.age.is_none(),
            age_seconds: entry.age.map(|age| age.as_secs()),
        }));
    }
    Ok(json!(entries))
}
