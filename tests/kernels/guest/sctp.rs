//! Real SCTP sockets, which check the CRC32c that a new port needs.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{Lab, Machine, TARGET_PORT};
use socket2::{Domain, Protocol, Socket, Type};

const PATIENCE: Duration = Duration::from_secs(20);
/// The kernel sends these as one buffer, with one set of headers.
const SEVERAL_PACKETS: usize = 8000;

pub fn associations_are_translated(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("client", 0)?;
    for node in [0, 1] {
        let backend = lab.add_pod("backend", node)?;
        let listener = socket(lab, &backend, TARGET_PORT)?;
        listener.listen(8)?;
        let service = lab.service(&format!("sctp-{node}"));
        let service = service.exposed().backends(&[&backend]);
        super::publish_as(lab, &service, "SCTP", TARGET_PORT)?;

        let clients: [&Machine; _] = [&pod, lab.node(0), &lab.outside_client];
        for client in clients {
            for frontend in lab.frontends_for(client) {
                let to = service.at(frontend);
                // Toward its own address, the host sizes its chunks for the loopback device. Only
                // fragments could carry a long one on, and Sluice translates none of SCTP.
                let is_by_loopback = to.ip() == client.address(lab.family);
                let size = if is_by_loopback {
                    1000
                } else {
                    SEVERAL_PACKETS
                };
                converse(socket(lab, client, 0)?, to, &listener, size)
                    .with_context(|| format!("{client} → {frontend:?} → a pod on node {node}"))?;
            }
        }
    }
    Ok(())
}

/// Bound to one address, or it would offer its peer the others, which no proxy translates.
fn socket(lab: &Lab, machine: &Machine, port: u16) -> Result<Socket> {
    let address = SocketAddr::new(machine.address(lab.family), port);
    machine.enter(|| {
        let domain = Domain::for_address(address);
        let socket = Socket::new(domain, Type::STREAM, Some(Protocol::SCTP))?;
        socket.bind(&address.into())?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(socket)
    })
}

fn converse(mut client: Socket, to: SocketAddr, listener: &Socket, size: usize) -> Result<()> {
    client
        .connect_timeout(&to.into(), PATIENCE)
        .context("connecting")?;
    let (mut server, _) = listener.accept().context("accepting")?;
    let message: Vec<u8> = (0..=u8::MAX).cycle().take(size).collect();
    let pass = |from: &mut Socket, to: &mut Socket| {
        let mut received = vec![0; message.len()];
        from.write_all(&message)?;
        to.read_exact(&mut received)?;
        ensure!(received == message, "the message was changed");
        Ok(())
    };
    pass(&mut client, &mut server).context("sending")?;
    pass(&mut server, &mut client).context("replying")
}
