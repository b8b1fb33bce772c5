//! SR-IOV on a host that has none. The guest tests have a card.

use serde_json::Value;

use crate::{Operator, assert_says, start, stopped};

#[test]
fn a_table_for_what_is_no_physical_function_is_refused_at_its_line() {
    let daemon = start(crate::RAM);
    daemon.write("card.toml", "version = 1\n[sriov.lo]\nvfs = [{ vlan = 7 }]\n");
    assert_says(&daemon.refused("apply card.toml"), &["card.toml:2", "not an SR-IOV physical"]);
    assert_says(&daemon.refused("create sriov absent0 --count 2"), &["no interface \"absent0\""]);
    daemon.write("card.toml", "[sriov.lo]\nvfs = [\n  {},\n  { vlan = 4095 },\n]\n");
    assert_says(&daemon.refused("check card.toml"), &["card.toml:", "sriov.lo.vfs.1.vlan"]);
}

#[test]
fn the_advisor_names_a_winner_its_rivals_bottleneck_and_a_topology() {
    let cli = stopped();
    let advise = |flags: &str| -> Value {
        serde_json::from_str(&cli.ok(&format!("sriov advise --reference --json {flags}"))).unwrap()
    };
    let apart = advise("--chain frame=64,count=4");
    assert_eq!(apart["recommended"], "vf");
    assert_eq!(apart["layouts"]["switch"]["chains"][0]["bottleneck"], "uplink");
    assert_eq!(apart["topology"].as_str().unwrap().matches("vfio-pci").count(), 4);
    let chained = advise("--chain vms=6,frame=1518");
    assert_eq!(chained["recommended"], "switch");
    assert_eq!(chained["layouts"]["vf"]["chains"][0]["bottleneck"], "pcie");
    assert_eq!(advise("--chain vms=6,frame=1518 --pcie 5x16")["recommended"], "vf");
    let given = advise("--chain frame=64 --line-rate 25 --pcie 4x16 --cores 2 --uplink-ns 90+0.5");
    let values = ["line_rate", "pcie", "cores", "uplink_ns", "guest_ns"];
    let values = values.map(|name| given["parameters"][name]["value"].as_str().unwrap());
    assert_eq!(values, ["25", "4x16", "2", "90+0.500", "38+0.160"]);
    let light = advise("--chain vms=2,frame=1000,load=80Mbps --measure");
    assert_eq!(light["layouts"]["switch"]["chains"][0]["mpps"], 0.01);
    assert_eq!(light["parameters"]["switch_ns"]["source"], "this host");
    assert_says(&cli.refused("sriov advise --chain frame=64 --pcie 9x8"), &["give 1 to 6"]);
}
