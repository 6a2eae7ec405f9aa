//! Senders that never stop, as of logs and metrics. No silence ever times their flows out.

use std::{
    io::ErrorKind,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Machine, Service, stretched};

use crate::support::conntrack;

const PATIENCE: Duration = Duration::from_secs(3);

struct Sink {
    socket: UdpSocket,
    at: SocketAddr,
}

impl Sink {
    fn on(lab: &Lab, machine: &Machine, port: u16) -> Result<Self> {
        let at = SocketAddr::new(machine.address(lab.family), port);
        let socket = machine.enter(|| Ok(UdpSocket::bind(at)?))?;
        socket.set_read_timeout(Some(stretched(PATIENCE)))?;
        Ok(Self { socket, at })
    }

    fn gets(&self, text: &str) -> Result<SocketAddr> {
        let mut datagram = [0; 64];
        let (length, sender) = self.socket.recv_from(&mut datagram)?;
        let got = str::from_utf8(&datagram[..length])?;
        ensure!(got == text, "{} got {got:?}, not {text:?}", self.at);
        Ok(sender)
    }

    /// A datagram that is sent straight to it now must be the next that it gets.
    fn has_got_nothing(&self, lab: &Lab) -> Result<()> {
        connected(lab, lab.node(0), self.at)?.send(b"last")?;
        self.gets("last").map(drop)
    }
}

fn connected(lab: &Lab, client: &Machine, to: SocketAddr) -> Result<UdpSocket> {
    let socket = client.enter(|| Ok(UdpSocket::bind((lab.family.unspecified(), 0))?))?;
    socket.connect(to)?;
    socket.set_read_timeout(Some(stretched(PATIENCE)))?;
    Ok(socket)
}

/// Each sender's next datagram arrives, and the answer comes from the address that it dialled.
fn all_reach(senders: &[(String, UdpSocket)], sink: &Sink) -> Result<()> {
    senders.iter().try_for_each(|(label, socket)| {
        let exchange = || {
            socket.send(label.as_bytes())?;
            sink.socket.send_to(b"ok", sink.gets(label)?)?;
            anyhow::Ok(socket.recv(&mut [0; 2]).map(drop)?)
        };
        exchange().with_context(|| format!("{label}, which should reach {}", sink.at))
    })
}

pub fn connected_senders_follow_every_change(lab: &Lab) -> Result<()> {
    follow_changes(lab, |change| change())
}

pub fn connected_senders_follow_changes_made_with_the_agent_down(lab: &Lab) -> Result<()> {
    follow_changes(lab, |change| {
        lab.node(0).agent.kill()?;
        change()?;
        lab.node(0).agent.start()
    })
}

fn follow_changes(lab: &Lab, make: impl Fn(&dyn Fn() -> Result<()>) -> Result<()>) -> Result<()> {
    let [pod, a, b] = ["client", "a", "b"].map(|name| lab.add_pod(name, 0));
    let (pod, a, b) = (pod?, a?, b?);
    let (first, second) = (Sink::on(lab, &a, 9000)?, Sink::on(lab, &b, 9000)?);
    let other_port = Sink::on(lab, &b, 9001)?;
    let logs = lab.service("logs").exposed();
    let lead_to = |backends: &[&Machine], port: u16| {
        let mut slice = Service::backends(logs.clone(), backends).slice(lab.family);
        slice["ports"][1]["port"] = port.into();
        make(&|| lab.apply_object(&slice))?;
        lab.settle()
    };
    lab.apply(&logs)?;
    lead_to(&[&a], 9000)?;

    let mut senders = Vec::new();
    for client in [&pod, &**lab.node(0), &lab.outside_client] {
        for to in lab.frontends_for(client).map(|frontend| logs.at(frontend)) {
            senders.push((format!("{client} to {to}"), connected(lab, client, to)?));
        }
    }
    all_reach(&senders, &first)?;

    lead_to(&[], 9000)?;
    for (label, socket) in &senders {
        // The host's own datagram is dropped, as well as refused.
        let sent = match socket.send(b"to nobody") {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            sent => sent.map(drop),
        };
        let error = sent.and_then(|()| socket.recv(&mut [0; 2])).err();
        let kind = error.map(|error| error.kind());
        ensure!(
            kind == Some(ErrorKind::ConnectionRefused),
            "{label}: {kind:?}"
        );
    }
    conntrack::await_count(lab, first.at, 0)?;
    first.has_got_nothing(lab)?;

    lead_to(&[&b], 9000)?;
    all_reach(&senders, &second)?;
    lead_to(&[&b], 9001)?;
    all_reach(&senders, &other_port)?;
    conntrack::await_count(lab, second.at, 0)?;

    make(&|| lab.delete_object(&logs.object()))?;
    lab.settle()?;
    for (_, socket) in &senders {
        socket.send(b"to no Service")?;
    }
    [first, second, other_port]
        .iter()
        .try_for_each(|sink| sink.has_got_nothing(lab))
}
