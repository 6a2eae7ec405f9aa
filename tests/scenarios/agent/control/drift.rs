//! The Service maps are changed behind the agent's back, or run full.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Context as _, Result, ensure};
use bytemuck::Pod;
use lab::{Lab, Protocol, Scenario, within};
use proxy_common::{
    net::{self, L4Addr},
    service::Slot,
};
use serde_json::json;

use crate::support::{
    contents::{MAPS, contents},
    kernel::entries,
    operator::{await_idle, await_metric, restart_with},
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(drift_is_repaired_and_counted).on_manifests(),
        Scenario::new(overflow_spares_working_services_and_heals)
            .on_manifests()
            .long(),
    ]
}

fn spelt(value: &impl Pod) -> String {
    let bytes = bytemuck::bytes_of(value).iter().map(u8::to_string);
    bytes.collect::<Vec<_>>().join(" ")
}

pub fn delete(lab: &Lab, map: &str, key: &impl Pod) -> Result<()> {
    let line = format!("bpftool map delete pinned {MAPS}/{map} key {}", spelt(key));
    lab.node(0).run(&line).map(drop)
}

fn put(lab: &Lab, map: &str, key: &impl Pod, value: &impl Pod) -> Result<()> {
    let (key, value) = (spelt(key), spelt(value));
    let line = format!("bpftool map update pinned {MAPS}/{map} key {key} value {value}");
    lab.node(0).run(&line).map(drop)
}

fn drift_is_repaired_and_counted(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    restart_with(lab, &json!({ "iptables": { "syncPeriod": "500ms" } }), &[])?;
    let web = lab.service("web").annotated("sluice/algorithm", "maglev");
    // One backend would need no table.
    let twin = lab.add_pod("twin", 0)?;
    let web = lab.publish(web.backends(&[&backend, &twin]))?;
    await_idle(lab)?;
    let whole = contents(lab)?;

    let at = web.cluster_ip();
    let frontend = L4Addr::new(at.ip().into(), at.port(), net::Protocol::TCP);
    let pages = entries::<Slot, [u8; 4000]>(lab.node(0), "maglev")?;
    let (page, _) = *pages.first().context("no table")?;
    delete(lab, "frontends", &frontend)?;
    delete(lab, "maglev", &page)?;
    put(lab, "backends", &Slot { index: 0, ..page }, &frontend)?;
    put(lab, "nodes", &frontend.address, &1_u8)?;

    for map in ["frontends", "maglev", "backends", "nodes"] {
        await_metric(
            lab,
            &format!(r#"sluice_map_repairs_total{{map="{map}"}}"#),
            1.0,
        )?;
    }
    lab::eventually("the maps are whole", || {
        ensure!(contents(lab)? == whole);
        Ok(())
    })?;
    ensure!(client.spread(Protocol::Tcp, web.cluster_ip(), 40)?.len() == 2);
    lab.node(0).agent.stop().map(drop)
}

/// 100 ports with 5,300 endpoints each are more than the maps take.
fn overflow_spares_working_services_and_heals(lab: &Lab) -> Result<()> {
    const PATIENCE: Duration = Duration::from_mins(3);
    let agent = &lab.node(0).agent;
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let mut connection = client.connect(web.cluster_ip())?;
    let await_log = |words: &str| {
        within(PATIENCE, words, || {
            client
                .reaches(web.cluster_ip(), &backend)
                .expect("the working Service works");
            ensure!(agent.log().contains(words));
            Ok(())
        })
    };
    let entries = contents(lab)?.len();

    let glutton = lab.service("glutton");
    let (mut object, mut slice) = (glutton.object(), glutton.slice(lab.family));
    let port = |n: u16| json!({ "name": format!("p{n}"), "port": n });
    object["spec"]["ports"] = (1..=100).map(port).collect();
    slice["ports"] = object["spec"]["ports"].clone();
    let endpoint = |n: u32| json!({ "addresses": [Ipv4Addr::from_bits(0x6440_0000 + n)] });
    slice["endpoints"] = (1..=5300).map(endpoint).collect();
    lab.apply_object(&slice)?;
    lab.apply_object(&object)?;
    await_log("limit of 500000 endpoints")?;
    connection.ask()?.answered_by(&backend)?;

    lab.delete_object(&object)?;
    await_metric(lab, "sluice_services_not_programmed", 0.0)?;
    lab.settle()?;
    client.ask(Protocol::Tcp, web.cluster_ip())?;
    ensure!(contents(lab)?.len() == entries, "entries are left over");
    Ok(())
}
