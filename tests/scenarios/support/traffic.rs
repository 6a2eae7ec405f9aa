//! Flows that must come through whatever is done to the agent.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{
    Answer, Connection, Datagrams, Family, Frontend, Lab, Machine, Outcome, Pod, Protocol, Service,
    eventually,
};

enum Socket {
    Tcp(Connection),
    Udp(Datagrams),
}

/// A flow that is held open, with the backend and the source that it began with.
pub struct Held {
    socket: Socket,
    name: String,
    to: SocketAddr,
    pub first: Answer,
}

impl Held {
    pub fn open(client: &Machine, protocol: Protocol, to: SocketAddr) -> Result<Self> {
        let name = format!("{protocol} from {client} to {to}");
        let mut socket = match protocol {
            Protocol::Tcp => Socket::Tcp(client.connect(to)?),
            Protocol::Udp => Socket::Udp(client.udp(Family::of(to.ip()))?),
        };
        let first = socket
            .ask(to)?
            .answer()
            .with_context(|| format!("opening {name}"))?;
        Ok(Self {
            socket,
            name,
            to,
            first,
        })
    }

    pub fn protocol(&self) -> Protocol {
        match self.socket {
            Socket::Tcp(_) => Protocol::Tcp,
            Socket::Udp(_) => Protocol::Udp,
        }
    }

    pub fn ask(&mut self) -> Result<Outcome> {
        self.socket.ask(self.to)
    }

    /// Fails unless the same backend answers, and sees the same address and port.
    pub fn check(&mut self) -> Result<()> {
        let outcome = self.ask()?;
        self.is_as_at_first(&outcome)
    }

    /// Like [`Self::check`], but a datagram may have to be sent again.
    pub fn check_despite_one_loss(&mut self) -> Result<()> {
        match self.ask()? {
            Outcome::TimedOut if self.protocol() == Protocol::Udp => self.check(),
            outcome => self.is_as_at_first(&outcome),
        }
    }

    /// Like [`Self::check`], and a connection carries `size` bytes each way.
    pub fn check_bulk(&mut self, size: u64) -> Result<()> {
        if let Socket::Tcp(connection) = &mut self.socket {
            for transfer in [Connection::upload, Connection::download] {
                (transfer(connection, size.try_into()?).and_then(Outcome::answer))
                    .with_context(|| self.name.clone())?;
            }
        }
        self.check()
    }

    fn is_as_at_first(&self, outcome: &Outcome) -> Result<()> {
        let expected = Outcome::Answered(self.first.clone());
        outcome.is(&expected).with_context(|| self.name.clone())
    }

    pub fn close(self) -> Result<()> {
        match self.socket {
            Socket::Tcp(connection) => connection.close().context(self.name),
            Socket::Udp(_) => Ok(()),
        }
    }
}

impl Socket {
    fn ask(&mut self, to: SocketAddr) -> Result<Outcome> {
        match self {
            Self::Tcp(connection) => connection.ask(),
            Self::Udp(socket) => socket.ask(to),
        }
    }
}

/// A Service with two backends on the last node, and every kind of client on the first.
pub struct Stage<'a> {
    lab: &'a Lab,
    pub web: Service,
    pub client: Pod,
    backends: [Pod; 2],
}

impl<'a> Stage<'a> {
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let far = lab.nodes.len() - 1;
        let backends = [lab.add_pod("a", far)?, lab.add_pod("b", far)?];
        let web = lab.service("web").exposed();
        Ok(Self {
            lab,
            client: lab.add_pod("client", 0)?,
            web: lab.publish(web.backends(&[&backends[0], &backends[1]]))?,
            backends,
        })
    }

    fn ways(&self) -> [(&Machine, SocketAddr); 3] {
        [
            (&self.client, self.web.cluster_ip()),
            (self.lab.node(0), self.web.cluster_ip()),
            (&self.lab.outside_client, self.web.at(Frontend::NodePort(0))),
        ]
    }

    /// Opens `each` flows of each protocol from each client.
    pub fn hold(&self, each: usize) -> Result<Vec<Held>> {
        let mut held = Vec::new();
        for (client, to) in self.ways() {
            for protocol in Protocol::BOTH {
                for _ in 0..each {
                    held.push(Held::open(client, protocol, to)?);
                }
            }
        }
        Ok(held)
    }

    /// Opens `each` flows of each protocol by direct server return. They live in the programs'
    /// records alone, and need two nodes.
    pub fn hold_direct(&self, each: usize) -> Result<Vec<Held>> {
        let (lab, [a, b]) = (self.lab, &self.backends);
        let direct = lab.service("direct").exposed().backends(&[a, b]);
        let direct = lab.publish(direct.annotated("sluice/forwarding", "dsr"))?;
        let to = direct.at(Frontend::LoadBalancer);
        await_direct_return(&lab.outside_client, to)?;
        let protocols = Protocol::BOTH.into_iter().cycle().take(2 * each);
        (protocols.map(|protocol| Held::open(&lab.outside_client, protocol, to))).collect()
    }

    /// Does `work` while `held` are in constant use, and new connections come and go.
    pub fn under_load<T>(&self, held: &mut [Held], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut recent = VecDeque::new();
        let mut ways = self.ways().into_iter().cycle();
        let churn = || {
            let (client, to) = ways.next().context("no client")?;
            recent.push_back(Held::open(client, Protocol::Tcp, to)?);
            recent.iter_mut().try_for_each(Held::check)?;
            let oldest = (recent.len() > 5).then(|| recent.pop_front()).flatten();
            oldest.map_or(Ok(()), Held::close)
        };
        meanwhile(|| check_all(held), || meanwhile(churn, work))
    }
}

/// Until the agents have listed the Nodes, they use NAT.
pub fn await_direct_return(client: &Machine, to: SocketAddr) -> Result<()> {
    eventually("the backend answers directly", || {
        let peer = client.glance(Protocol::Udp, to)?.answer()?.peer;
        ensure!(
            peer.ip() == client.address(Family::of(to.ip())),
            "it saw {peer}"
        );
        Ok(())
    })
}

pub fn check_all(held: &mut [Held]) -> Result<()> {
    held.iter_mut().try_for_each(Held::check)
}

/// Repeats `step` on another thread during `work`, and once more after it.
pub fn meanwhile<T>(
    mut step: impl FnMut() -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    /// Leaves a small machine some time for the work.
    const PAUSE: Duration = Duration::from_millis(1);
    let is_done = AtomicBool::new(false);
    let (begin, has_begun) = mpsc::channel();
    thread::scope(|scope| {
        let steps = scope.spawn(|| {
            begin.send(())?;
            loop {
                step()?;
                thread::sleep(PAUSE);
                if is_done.load(Ordering::Relaxed) {
                    return step();
                }
            }
        });
        // On a busy machine, the work could be over before the thread has started.
        has_begun.recv()?;
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        steps.join().expect("a step panicked").and(outcome)
    })
}
