//! A TCP connection that is held open.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, SockRef, Socket, Type};

use super::{
    GLANCE, PATIENCE,
    outcome::{Answer, Outcome},
    server::{read_pattern, write_pattern},
};
use crate::{Family, Machine};

pub struct Connection(BufReader<TcpStream>);

impl Machine {
    pub fn connect(&self, to: SocketAddr) -> Result<Connection> {
        self.connect_from(0, to)
    }

    /// Connects from a source port that other connections may share.
    pub fn connect_from(&self, port: u16, to: SocketAddr) -> Result<Connection> {
        Connection::open(self.tcp_socket(Family::of(to.ip()), port)?, to, PATIENCE)
            .with_context(|| format!("{self} connects to {to}"))
    }

    /// Sends a SYN from that port, which nobody may answer, and gives up.
    pub fn attempt_from(&self, port: u16, to: SocketAddr) -> Result<()> {
        let attempt = Connection::open(self.tcp_socket(Family::of(to.ip()), port)?, to, GLANCE);
        ensure!(attempt.is_err(), "{to} has answered {self}");
        Ok(())
    }

    pub(super) fn tcp_socket(&self, family: Family, port: u16) -> Result<Socket> {
        let local = SocketAddr::new(family.unspecified(), port);
        self.enter(|| {
            let socket = Socket::new(Domain::for_address(local), Type::STREAM, None)?;
            if port != 0 {
                socket.set_reuse_address(true)?;
                socket.bind(&local.into())?;
            }
            Ok(socket)
        })
    }
}

impl Connection {
    pub(super) fn open(socket: Socket, to: SocketAddr, limit: Duration) -> io::Result<Self> {
        let limit = crate::confine::stretched(limit);
        socket.connect_timeout(&to.into(), limit)?;
        socket.set_read_timeout(Some(limit))?;
        socket.set_write_timeout(Some(limit))?;
        socket.set_tcp_nodelay(true)?;
        Ok(Self(BufReader::new(socket.into())))
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        Ok(self.0.get_ref().local_addr()?)
    }

    /// Asks the backend for its name.
    pub fn ask(&mut self) -> Result<Outcome> {
        match self.send("who") {
            Ok(()) => self.receive(),
            Err(error) => Outcome::of_error(error),
        }
    }

    /// Sends `size` bytes, each of which the backend checks.
    pub fn upload(&mut self, size: usize) -> Result<Outcome> {
        self.send(&format!("upload {size}"))?;
        write_pattern(self.0.get_ref(), size).context("uploading")?;
        self.receive()
    }

    /// Fetches `size` bytes, and checks each.
    pub fn download(&mut self, size: usize) -> Result<Outcome> {
        self.send(&format!("download {size}"))?;
        read_pattern(&mut self.0, size).context("downloading")?;
        self.receive()
    }

    /// Closes, and waits until the backend has too.
    pub fn close(mut self) -> Result<()> {
        self.0.get_ref().shutdown(Shutdown::Write)?;
        self.receive()?.is(&Outcome::Broken)
    }

    pub fn reset(self) -> Result<()> {
        Ok(SockRef::from(self.0.get_ref()).set_linger(Some(Duration::ZERO))?)
    }

    pub fn send(&self, request: &str) -> io::Result<()> {
        self.0
            .get_ref()
            .write_all(format!("{request}\n").as_bytes())
    }

    pub fn receive(&mut self) -> Result<Outcome> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Ok(0) => Ok(Outcome::Broken),
            Ok(_) => Answer::parse(&line).map(Outcome::Answered),
            Err(error) => Outcome::of_error(error),
        }
    }
}
