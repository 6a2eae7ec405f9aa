//! Direct server return for packets that are yet to be segmented.

use std::process::Command;

use anyhow::{Result, ensure};
use lab::{Family, Frontend, Lab, Scenario, Shape, UPLINK, eventually};

use super::far_backend;
use crate::support::direct_return::{direct, published};
use crate::support::kernel::statistic;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(too_big_errors_have_right_checksums_after_gro)
            .only(Shape::is_default)
            .everyday_on(Shape::is_default),
        Scenario::new(packets_above_64_kib_are_relayed)
            .only(Shape::is_default)
            .in_one_family()
            .spoils_cluster()
            .long(),
    ]
}

/// GRO leaves a packet's checksum to be finished, and a device with no offload then finishes it.
fn too_big_errors_have_right_checksums_after_gro(lab: &Lab) -> Result<()> {
    let (client, node, (backend, _, to)) = (&lab.outside_client, lab.node(0), far_backend(lab)?);
    let names = lab.family.pick(
        ["IcmpInDestUnreachs", "IcmpInCsumErrors"],
        ["Icmp6InPktTooBigs", "Icmp6InCsumErrors"],
    );
    let read = || anyhow::Ok([statistic(client, names[0])?, statistic(client, names[1])?]);
    let before = read()?;
    node.run(&format!("ethtool -K {UPLINK} gro on tx off"))?;
    client.connect(to)?.upload(1 << 20)?.answered_by(&backend)?;
    node.run(&format!("ethtool -K {UPLINK} gro off tx on"))?;
    let after = read()?;
    ensure!(
        after[0] > before[0] && after[1] == before[1],
        "{names:?} went from {before:?} to {after:?}"
    );
    Ok(())
}

/// BIG TCP makes them. Linux 6.1 has it for IPv6 alone, and so has its `ip`.
fn packets_above_64_kib_are_relayed(lab: &Lab) -> Result<()> {
    let (client, node, backend) = (&lab.outside_client, lab.node(0), lab.add_pod("backend", 1)?);
    let (web, _) = published(lab, direct(lab, &backend).dual_stack())?;
    lab.settle_in(Family::V6)?;
    let (router, port) = (&*lab.router, lab.router.port(node));
    for (machine, device) in [
        (client, UPLINK),
        (router, "lan"),
        (router, port),
        (node, UPLINK),
    ] {
        machine.ip(&format!("link set {device} gso_max_size 180000"))?;
    }
    router.run(&format!("ethtool -K {port} tx on"))?;
    let nft = |script: &str| router.output(Command::new("nft").args(["-f", "-"]), script);
    nft(&format!(
        "table netdev big {{
            chain relayed {{
                type filter hook ingress device {port} priority 0; meta length > 70000 counter
            }}
        }}"
    ))?;

    let resent = || statistic(client, "TcpRetransSegs");
    let before = resent()?;
    let mut connection = client.connect(web.at_in(Frontend::LoadBalancer, Family::V6))?;
    eventually("a large packet is relayed", || {
        connection.upload(8 << 20)?.answered_by(&backend)?;
        ensure!(
            !nft("list table netdev big")?.contains("packets 0 "),
            "none is"
        );
        Ok(())
    })?;
    // The first ten segments are too big for the encapsulation. One large packet has over fifty.
    let resent = resent()? - before;
    ensure!(resent < 50, "{resent} segments were sent again");
    Ok(())
}
