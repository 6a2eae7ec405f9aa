//! The backend. It answers each datagram, and each line on a connection, with `NAME PEER`.
//!
//! Before it answers, the line `upload N` has it read N bytes, and `download N` has it send them.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use crate::{Family, address::Addresses};

/// The port of every machine's server.
pub const TARGET_PORT: u16 = 8080;

/// The port of a [`Server::greeter`].
pub const GREETING_PORT: u16 = 8081;

const BACKLOG: i32 = 1024;
/// Room for the datagrams of several volleys.
const RECEIVE_BUFFER: usize = 2 << 20;

pub struct Server {
    sockets: Vec<Socket>,
    stopped: Arc<AtomicBool>,
}

impl Server {
    /// Listens in the calling thread's network namespace.
    pub fn start(name: &str, addresses: Addresses) -> Result<Self> {
        let mut server = Self {
            sockets: Vec::new(),
            stopped: Arc::default(),
        };
        for family in Family::BOTH {
            let address = SocketAddr::new(addresses.get(family), TARGET_PORT);
            let (tcp, udp) = (bind(address, Type::STREAM)?, bind(address, Type::DGRAM)?);
            tcp.listen(BACKLOG)?;
            setsockopt(&udp, sockopt::RcvBufForce, &RECEIVE_BUFFER)?;
            server.sockets.extend([tcp.try_clone()?, udp.try_clone()?]);

            let (tcp_name, udp_name) = (name.to_owned(), name.to_owned());
            let stopped = Arc::clone(&server.stopped);
            thread::spawn(move || accept(&tcp.into(), &tcp_name));
            thread::spawn(move || answer_datagrams(&udp, &udp_name, &stopped));
        }
        Ok(server)
    }

    /// Answers each TCP connection unasked, and closes it. It needs no thread for each, and so
    /// keeps up with volleys on a busy machine.
    pub fn greeter(name: &str, addresses: Addresses) -> Result<Self> {
        let listen = |family| {
            let tcp = bind(
                SocketAddr::new(addresses.get(family), GREETING_PORT),
                Type::STREAM,
            )?;
            tcp.listen(BACKLOG)?;
            let (listener, name) = (TcpListener::from(tcp.try_clone()?), name.to_owned());
            thread::spawn(move || {
                while let Ok((mut stream, peer)) = listener.accept() {
                    // The client notices a lost answer.
                    let _ = stream.write_all(format!("{name} {peer}\n").as_bytes());
                }
            });
            Ok(tcp)
        };
        Ok(Self {
            sockets: Family::BOTH
                .into_iter()
                .map(listen)
                .collect::<Result<_>>()?,
            stopped: Arc::default(),
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        for socket in &self.sockets {
            // This wakes the socket's thread, although for UDP it reports "not connected".
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Binds to one address, so that replies come from it, and before any link has that address.
fn bind(address: SocketAddr, kind: Type) -> Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    socket.set_freebind_v4(true)?;
    // An earlier greeter's connections may be in TIME-WAIT.
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

fn answer_datagrams(socket: &Socket, name: &str, stopped: &AtomicBool) {
    while !stopped.load(Ordering::SeqCst) {
        if let Ok((_, sender)) = socket.recv_from(&mut [])
            && let Some(peer) = sender.as_socket()
        {
            // The client notices a lost reply.
            let _ = socket.send_to(format!("{name} {peer}").as_bytes(), &sender);
        }
    }
}

fn accept(listener: &TcpListener, name: &str) {
    while let Ok((stream, peer)) = listener.accept() {
        let answer = format!("{name} {peer}\n");
        // An error closes the connection, which the client reports.
        thread::spawn(move || converse(&stream, &answer));
    }
}

fn converse(mut stream: &TcpStream, answer: &str) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    let mut line = String::new();
    while reader.read_line(&mut line)? > 0 {
        match line.trim_end().split_once(' ') {
            Some(("upload", size)) => read_pattern(&mut reader, size.parse()?)?,
            Some(("download", size)) => write_pattern(stream, size.parse()?)?,
            _ => {}
        }
        stream.write_all(answer.as_bytes())?;
        line.clear();
    }
    Ok(())
}

/// Bulk data repeats this block. Its length is prime, so a misplaced segment shows.
fn pattern() -> Vec<u8> {
    (0..=250).cycle().take(65_521).collect()
}

pub(super) fn write_pattern(mut writer: impl Write, size: usize) -> Result<()> {
    let block = pattern();
    for offset in (0..size).step_by(block.len()) {
        writer.write_all(&block[..block.len().min(size - offset)])?;
    }
    Ok(())
}

pub(super) fn read_pattern(mut reader: impl Read, size: usize) -> Result<()> {
    let block = pattern();
    let mut received = vec![0; block.len()];
    for offset in (0..size).step_by(block.len()) {
        let length = block.len().min(size - offset);
        reader.read_exact(&mut received[..length])?;
        ensure!(
            received[..length] == block[..length],
            "corrupt data after byte {offset}"
        );
    }
    Ok(())
}
