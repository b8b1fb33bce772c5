//! `switch_fdb`: the addresses that switches know.

use std::time::Instant;

use rpc::{Error, Params};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use vswitch::Switch;

use crate::daemon::live::Live;
use crate::topology::{Name, Section};

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FdbParams {
    /// Without one, every switch.
    #[serde(default)]
    pub(crate) switch: Option<String>,
    /// Forget the learned addresses first.
    #[serde(default)]
    pub(crate) flush: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Entry {
    pub(crate) switch: String,
    pub(crate) port: String,
    /// 0 is the default network. A static address on a trunk has none, as it is in all.
    pub(crate) vlan: Option<u16>,
    pub(crate) mac: String,
    #[serde(rename = "static")]
    pub(crate) is_static: bool,
    pub(crate) age_seconds: Option<u64>,
}

pub(super) fn list(live: &Live, params: Params) -> Result<Json, Error> {
    let FdbParams { switch, flush } = params.parse()?;
    let only =
        switch.map(|name| Name::new(&name)).transpose()?.map(|name| Section::Switch.id(&name));
    let inventory = live.lock();
    only.iter().try_for_each(|id| inventory.declared.topology.find(id).map(drop))?;
    let chosen =
        inventory.running.iter().filter(|(id, _)| only.as_ref().is_none_or(|only| only == *id));
    let switches: Vec<_> = chosen
        .filter_map(|(id, instance)| {
            Some((id.name.clone(), instance.downcast::<Switch>()?.clone()))
        })
        .collect();
    drop(inventory);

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
