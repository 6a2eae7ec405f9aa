//! A UDP backend that the test itself plays, so that it sees each datagram whole.

use std::{
    io::ErrorKind,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{Lab, Machine, Service, stretched};
use socket2::{Domain, Socket, Type};

const PORT: u16 = 7;

pub struct Echo(pub UdpSocket);

impl Echo {
    /// Publishes `service` with the echo's port as its target.
    pub fn behind(lab: &Lab, service: &Service, backend: &Machine) -> Result<Self> {
        Self::on_port(lab, service, backend, PORT)
    }

    pub fn on_port(lab: &Lab, service: &Service, backend: &Machine, port: u16) -> Result<Self> {
        let socket = bind(backend, (backend.address(lab.family), port).into())?;
        publish_with_target_port(lab, service, port)?;
        Ok(Self(socket))
    }

    /// Sends `length` bytes there and back, and returns the source that the backend saw.
    pub fn trip(&self, client: &UdpSocket, to: SocketAddr, length: usize) -> Result<SocketAddr> {
        let sent: Vec<u8> = (0..=250).cycle().take(length).collect();
        let mut received = vec![0; 1 << 16];
        client.send_to(&sent, to)?;
        let (length, peer) = self.0.recv_from(&mut received).context("at the backend")?;
        ensure!(
            received[..length] == sent,
            "the backend got {length} other bytes"
        );
        self.0.send_to(&sent, peer)?;
        let (length, source) = client
            .recv_from(&mut received)
            .context("back at the client")?;
        ensure!(
            received[..length] == sent && source == to,
            "{length} bytes from {source}"
        );
        Ok(peer)
    }

    /// Closes the port until `client` has been told so, and opens it again.
    pub fn refuse_once(
        self,
        backend: &Machine,
        client: &UdpSocket,
        to: SocketAddr,
    ) -> Result<Self> {
        let (address, patience) = (self.0.local_addr()?, self.0.read_timeout()?);
        drop(self);
        client.connect(to)?;
        client.send(b"who")?;
        let error = client.recv(&mut [0; 9]).err().context("an answer")?;
        ensure!(error.kind() == ErrorKind::ConnectionRefused, "{error}");
        let socket = bind(backend, address)?;
        socket.set_read_timeout(patience)?;
        Ok(Self(socket))
    }
}

/// For sockets whose datagrams must all arrive, however busy the machine is.
pub fn be_patient(sockets: &[&UdpSocket]) -> Result<()> {
    let patience = Some(stretched(Duration::from_secs(3)));
    Ok((sockets.iter()).try_for_each(|socket| socket.set_read_timeout(patience))?)
}

pub fn client(lab: &Lab, machine: &Machine) -> Result<UdpSocket> {
    bind(machine, (lab.family.unspecified(), 0).into())
}

/// A socket of `forger`'s that sends from another pod's address.
pub fn impostor(forger: &Machine, source: SocketAddr) -> Result<Socket> {
    forger.enter(|| {
        let socket = Socket::new(Domain::for_address(source), Type::DGRAM, None)?;
        socket.set_ip_transparent_v4(true)?;
        socket.bind(&source.into())?;
        Ok(socket)
    })
}

pub fn bind(machine: &Machine, address: SocketAddr) -> Result<UdpSocket> {
    let socket = machine.enter(|| Ok(UdpSocket::bind(address)?))?;
    socket.set_read_timeout(Some(stretched(Duration::from_millis(50))))?;
    Ok(socket)
}

pub fn publish_with_target_port(lab: &Lab, service: &Service, port: u16) -> Result<()> {
    let mut slice = service.slice(lab.family);
    for entry in slice["ports"].as_array_mut().context("no ports")? {
        entry["port"] = port.into();
    }
    lab.apply_object(&slice)?;
    lab.apply_object(&service.object())?;
    lab.settle()
}
