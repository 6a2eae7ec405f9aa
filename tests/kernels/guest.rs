//! In a guest: scenarios for what the modules of a distribution's kernel add.

mod devices;
mod encryption;
mod ipvs;
mod nfs;
mod sctp;

use std::{fs, process::ExitCode};

use anyhow::{Result, ensure};
use lab::{Lab, Machine, Scenario, Service, Shape, UPLINK};
use serde_json::Value;

pub fn run() -> ExitCode {
    let scenarios = [
        Scenario::new(clsact_is_used_only_without_tcx).in_one_family(),
        Scenario::new(sctp::associations_are_translated),
        Scenario::new(devices::vlan_is_served),
        Scenario::new(devices::bond_is_served_through_a_failover),
        Scenario::new(devices::status_says_that_xdp_does_nothing_on_a_bond).in_one_family(),
        Scenario::new(devices::ipip_carries_services).in_one_family(),
        Scenario::new(encryption::esp_carries_every_flow),
        Scenario::new(encryption::wireguard_carries_every_flow),
        Scenario::new(nfs::kernel_client_follows_the_service).in_one_family(),
        Scenario::new(ipvs::node_is_taken_over_from_ipvs_mode).in_one_family(),
        Scenario::new(encryption::esp_carries_every_flow_of_kube_proxy).in_one_family(),
        Scenario::new(encryption::wireguard_carries_every_flow_of_kube_proxy).in_one_family(),
    ];
    lab::run(&scenarios.map(|scenario| scenario.only(Shape::is_default)))
}

fn clsact_is_used_only_without_tcx(lab: &Lab) -> Result<()> {
    let is_oldest = fs::read_to_string("/proc/sys/kernel/osrelease")?.starts_with("6.1.");
    let filters = lab
        .node(0)
        .run(&format!("tc filter show dev {UPLINK} ingress"))?;
    ensure!(filters.contains("sluice") == is_oldest, "{filters:?}");
    Ok(())
}

/// Fails unless `backend` answers `clients` on every frontend of `service`.
fn all_reach(lab: &Lab, clients: &[&Machine], service: &Service, backend: &Machine) -> Result<()> {
    clients.iter().try_for_each(|client| {
        let mut frontends = lab.frontends_for(client);
        frontends.try_for_each(|frontend| client.reaches(service.at(frontend), backend))
    })
}

/// Publishes `service` with one port, for a server that is not the lab's own.
fn publish_as(lab: &Lab, service: &Service, protocol: &str, target_port: u16) -> Result<()> {
    let edit = |ports: &mut Value, field: &str| {
        let mut port = ports[0].take();
        port["protocol"] = protocol.into();
        port[field] = target_port.into();
        *ports = [port].into();
    };
    let (mut object, mut slice) = (service.object(), service.slice(lab.family));
    edit(&mut object["spec"]["ports"], "targetPort");
    edit(&mut slice["ports"], "port");
    lab.apply_object(&slice)?;
    lab.apply_object(&object)?;
    lab.settle()
}
