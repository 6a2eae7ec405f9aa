//! The web pods' server, and the clients that must never see a failure.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};

const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);

/// Answers each line with the pod's address.
pub fn serve() -> Result<()> {
    for stream in TcpListener::bind("0.0.0.0:8080")?.incoming().flatten() {
        thread::spawn(move || -> Result<()> {
            let answer = format!("{}\n", stream.local_addr()?.ip());
            for line in BufReader::new(&stream).lines() {
                line?;
                (&stream).write_all(answer.as_bytes())?;
            }
            Ok(())
        });
    }
    Ok(())
}

/// The network namespace of the pod named `client`.
pub struct ClientPod(File);

impl ClientPod {
    pub fn find() -> Result<Self> {
        let mut processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
        let client = processes.find(|process| {
            fs::read(process.join("cmdline")).is_ok_and(|line| line.ends_with(b"as-the-client\0"))
        });
        let namespace = client.context("the client is not running")?.join("ns/net");
        Ok(Self(File::open(namespace)?))
    }

    pub fn connect(&self, to: SocketAddr) -> Result<Connection> {
        self.enter(|| Connection::open(to))
    }

    pub fn resolver(&self, server: IpAddr) -> Result<Resolver> {
        let socket = self.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
        socket.connect((server, 53))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Resolver(socket))
    }

    fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let there = || setns(&self.0, CloneFlags::CLONE_NEWNET).map(|()| work())?;
        thread::scope(|scope| scope.spawn(there).join()).expect("clients never panic")
    }
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn open(to: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&to, PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The address of the pod at the other end.
    pub fn ask(&mut self) -> Result<IpAddr> {
        self.0.get_mut().write_all(b"\n")?;
        let mut answer = String::new();
        self.0.read_line(&mut answer)?;
        answer.trim().parse().context("the connection was closed")
    }

    /// Asks as a load balancer asks a health-check NodePort.
    pub fn expect_healthy(mut self) -> Result<()> {
        self.0.get_mut().write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let mut answer = String::new();
        self.0.read_to_string(&mut answer)?;
        ensure!(answer.split(' ').nth(1) == Some("200"), "{answer:?}");
        Ok(())
    }
}

/// A DNS client that keeps its source port, and never asks twice.
pub struct Resolver(UdpSocket);

impl Resolver {
    /// The address of the pod that answers.
    pub fn ask(&self) -> Result<IpAddr> {
        // One question: the A record of `who`.
        self.0
            .send(b"\0\x01\0\0\0\x01\0\0\0\0\0\0\x03who\0\0\x01\0\x01")?;
        let mut reply = [0; 512];
        let length = self.0.recv(&mut reply)?;
        ensure!(reply[6..8] == [0, 1], "the reply has no answer");
        Ok(IpAddr::from(
            *reply[..length].last_chunk::<4>().context("a short reply")?,
        ))
    }
}

pub type Client<'a> = (&'static str, &'a mut (dyn FnMut() -> Result<()> + Send));

/// Has each client ask again and again, from before `work` until after it. None may fail once.
pub fn under_load<const N: usize>(
    mut clients: [Client<'_>; N],
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    for (name, ask) in &mut clients {
        ask().with_context(|| format!("{name}, beforehand"))?;
    }
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let threads = clients.map(|(name, ask)| {
            scope.spawn(move || {
                for request in 1.. {
                    let is_last = is_over.load(Ordering::SeqCst);
                    ask().with_context(|| format!("{name}, request {request}"))?;
                    if is_last {
                        println!("  {name}: {request} requests, none failed");
                        break;
                    }
                    thread::sleep(PAUSE);
                }
                Ok(())
            })
        });
        let outcome = work();
        is_over.store(true, Ordering::SeqCst);
        let mut ends = threads.into_iter();
        outcome.and(ends.try_for_each(|thread| thread.join().expect("clients never panic")))
    })
}
