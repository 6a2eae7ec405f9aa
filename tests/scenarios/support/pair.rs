//! Both ends of a flow, for tests in which the backend speaks first or ends the connection.

use std::{
    io::{self, Read, Write},
    net::SocketAddr,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{Family, Lab, Machine, Protocol, Service, stretched};
use socket2::{Domain, Socket, Type};

const PATIENCE: Duration = Duration::from_secs(3);
/// Where the backend's end is.
pub const PORT: u16 = 9000;

/// Creates a Service that leads to [`PORT`], without waiting for the proxies.
pub fn apply(lab: &Lab, service: &Service) -> Result<()> {
    for mut slice in service.slices() {
        for port in slice["ports"].as_array_mut().context("no ports")? {
            port["port"] = PORT.into();
        }
        lab.apply_object(&slice)?;
    }
    lab.apply_object(&service.object())
}

pub struct Pair {
    pub client: Socket,
    pub backend: Socket,
    name: String,
}

/// Sends one byte, and waits until it has arrived.
pub fn say(mut speaker: &Socket, mut hearer: &Socket) -> Result<()> {
    speaker.write_all(b"?")?;
    Ok(hearer.read_exact(&mut [0])?)
}

impl Pair {
    /// `to` must lead to `backend` alone.
    pub fn open(
        client: &Machine,
        protocol: Protocol,
        to: SocketAddr,
        backend: &Machine,
    ) -> Result<Self> {
        let name = format!("{protocol} from {client} to {to}");
        let family = Family::of(to.ip());
        let open = || {
            let server = bound(backend, protocol, (backend.address(family), PORT).into())?;
            if protocol == Protocol::Tcp {
                server.listen(1)?;
            }
            let client = bound(client, protocol, (family.unspecified(), 0).into())?;
            client.connect_timeout(&to.into(), stretched(PATIENCE))?;
            if protocol == Protocol::Tcp {
                return Ok([client, server.accept()?.0]);
            }
            client.send(b"")?;
            server.connect(&server.recv_from(&mut [])?.1)?;
            anyhow::Ok([client, server])
        };
        let [client, backend] = open().with_context(|| format!("opening {name}"))?;
        let pair = Self {
            client,
            backend,
            name,
        };
        pair.exchange().map(|()| pair)
    }

    /// The backend speaks, and the client answers. Each is connected, so neither address may change.
    pub fn exchange(&self) -> Result<()> {
        say(&self.backend, &self.client)
            .with_context(|| format!("the backend speaks on {}", self.name))?;
        say(&self.client, &self.backend)
            .with_context(|| format!("the client speaks on {}", self.name))
    }

    /// Sends so many bytes each way, over TCP.
    pub fn pour(&self, size: u64) -> Result<()> {
        let ends = [&self.client, &self.backend];
        for (mut from, to) in ends.into_iter().zip(ends.into_iter().rev()) {
            let arrived = thread::scope(|scope| {
                scope.spawn(move || {
                    let block = vec![0; 1 << 16];
                    // The reader notices a failure.
                    (0..size >> 16).try_for_each(|_| from.write_all(&block))
                });
                io::copy(&mut to.take(size), &mut io::sink())
            });
            ensure!(arrived? == size, "{} was closed", self.name);
        }
        self.exchange()
    }

    pub fn client_address(&self) -> Result<SocketAddr> {
        (self.client.local_addr()?.as_socket()).context("no IP socket")
    }
}

pub fn bound(machine: &Machine, protocol: Protocol, at: SocketAddr) -> Result<Socket> {
    machine.enter(|| {
        let kind = match protocol {
            Protocol::Tcp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
        };
        let socket = Socket::new(Domain::for_address(at), kind, None)?;
        // With a port of the kernel's choice, this could give two UDP sockets the same one.
        socket.set_reuse_address(at.port() != 0)?;
        socket.set_read_timeout(Some(stretched(PATIENCE)))?;
        socket.set_write_timeout(Some(stretched(PATIENCE)))?;
        socket.bind(&at.into())?;
        Ok(socket)
    })
}
