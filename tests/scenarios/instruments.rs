//! The lab notices the faults that the other scenarios rely on it to notice.

use std::net::SocketAddr;

use anyhow::Result;
use lab::{Lab, Machine, Network, Outcome, Protocol, Proxy, Scenario, Shape, TARGET_PORT};

pub fn scenarios() -> Vec<Scenario> {
    fn once(shape: Shape) -> bool {
        (shape.network, shape.proxy) == (Network::Routed, Proxy::NFTABLES)
    }
    vec![
        Scenario::new(lab_loses_a_packet_with_a_wrong_checksum).only(once),
        Scenario::new(lab_sees_a_reply_from_the_wrong_port).only(once),
    ]
}

fn lab_loses_a_packet_with_a_wrong_checksum(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let to = backend.endpoint(lab.family);
    client.reaches(to, &backend)?;

    tamper_with_replies(&backend, "@th,48,16 set 0x1234")?;
    client.glance(Protocol::Udp, to)?.is(&Outcome::TimedOut)
}

fn lab_sees_a_reply_from_the_wrong_port(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let to = backend.endpoint(lab.family);

    tamper_with_replies(&backend, "udp sport set 9")?;
    let wrong = Outcome::WrongSource(SocketAddr::new(to.ip(), 9));
    client.dial(Protocol::Udp, to)?.is(&wrong)
}

fn tamper_with_replies(backend: &Machine, action: &str) -> Result<()> {
    let chain = "chain replies { type filter hook output priority 0;";
    let rule = format!("udp sport {TARGET_PORT} {action};");
    backend
        .run(&format!("nft table inet tamper {{ {chain} {rule} }}; }}"))
        .map(drop)
}
