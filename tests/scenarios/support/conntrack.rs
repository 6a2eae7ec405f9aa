//! The first node's conntrack table, through the `conntrack` program.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use lab::{Family, Lab, Protocol, eventually};

/// The entries whose first packet went to `to`.
pub fn entries(lab: &Lab, protocol: Protocol, to: SocketAddr) -> Result<Vec<String>> {
    let listed = lab.node(0).run(&format!(
        "conntrack -L -o id -f {} -p {} --orig-dst {} --orig-port-dst {}",
        Family::of(to.ip()).pick("ipv4", "ipv6"),
        protocol.to_string().to_lowercase(),
        to.ip(),
        to.port(),
    ))?;
    Ok(listed.lines().map(str::to_owned).collect())
}

/// What tells each UDP entry from a successor with its tuple.
pub fn ids(lab: &Lab, to: SocketAddr) -> Result<Vec<String>> {
    let id = |entry: &String| Some(entry.rsplit_once("id=")?.1.to_owned());
    let mut ids: Vec<_> = entries(lab, Protocol::Udp, to)?
        .iter()
        .filter_map(id)
        .collect();
    ids.sort();
    Ok(ids)
}

pub fn await_count(lab: &Lab, to: SocketAddr, count: usize) -> Result<()> {
    eventually(
        &format!("conntrack has {count} UDP entries for {to}"),
        || {
            let found = entries(lab, Protocol::Udp, to)?;
            let first = &found[..found.len().min(5)];
            ensure!(found.len() == count, "it has {}: {first:#?}", found.len());
            Ok(())
        },
    )
}

/// Adds the entry that a DNAT rule would have made for an outside client's `port`.
pub fn plant(lab: &Lab, port: u16, [dialled, reached]: [SocketAddr; 2], kind: &str) -> Result<()> {
    let client = lab.outside_client.address(lab.family);
    let line = format!(
        "conntrack -I {kind} -t 300 -s {client} -d {} --sport {port} --dport {} \
         -r {} -q {client} --reply-port-src {} --reply-port-dst {port}",
        dialled.ip(),
        dialled.port(),
        reached.ip(),
        reached.port(),
    );
    lab.node(0).run(&line).map(drop)
}
