//! The pods' server, and the clients that must never see a failure.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};

pub const SERVER_PORT: u16 = 9376;
pub const DNS_PORT: u16 = 53;
/// The test gives up before a pod does.
const PODS_PATIENCE: Duration = Duration::from_mins(1);

/// Answers each empty line with the pod's address. After a line with an address, it asks there
/// instead, and passes the answers on. So the test can be a client in any pod, even in a guest.
pub fn serve() -> Result<()> {
    for stream in TcpListener::bind((Ipv4Addr::UNSPECIFIED, SERVER_PORT))?
        .incoming()
        .flatten()
    {
        thread::spawn(move || answer(&stream).or_else(|error| writeln!(&stream, "{error:#}")));
    }
    Ok(())
}

fn answer(mut stream: &TcpStream) -> Result<()> {
    let own = stream.local_addr()?.ip();
    let mut ask: Box<dyn FnMut() -> Result<IpAddr>> = Box::new(move || Ok(own));
    for line in BufReader::new(stream).lines() {
        match line?.parse::<SocketAddr>() {
            Ok(to) if to.port() == DNS_PORT => {
                let resolver = Resolver::open(to)?;
                ask = Box::new(move || resolver.ask());
            }
            Ok(to) => {
                let mut connection = Connection::open(to, PODS_PATIENCE)?;
                ask = Box::new(move || connection.ask());
            }
            Err(_) => stream.write_all(format!("{}\n", ask()?).as_bytes())?,
        }
    }
    Ok(())
}

/// Somebody who dials one frontend.
#[derive(Clone)]
pub struct Client {
    pub name: String,
    /// The server that dials for the test, unless the client is outside.
    pub pod: Option<IpAddr>,
    pub frontend: SocketAddr,
    pub patience: Duration,
}

impl Client {
    pub fn connect(&self) -> Result<Connection> {
        let Some(pod) = self.pod else {
            return Connection::open(self.frontend, self.patience);
        };
        let mut connection = Connection::open((pod, SERVER_PORT).into(), self.patience)?;
        connection.send(&format!("{}\n", self.frontend))?;
        Ok(connection)
    }

    pub fn ask(&self) -> Result<IpAddr> {
        self.connect()?.ask()
    }

    /// Opens a connection for each request.
    pub fn poller(&self) -> Poller<'_> {
        (self.name.clone(), Box::new(|| self.ask().map(drop)))
    }

    /// Keeps one connection for all requests.
    pub fn holder(&self) -> Result<Poller<'static>> {
        let (name, mut held) = (format!("one flow of {}", self.name), self.connect()?);
        Ok((name, Box::new(move || held.ask().map(drop))))
    }
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    fn open(to: SocketAddr, patience: Duration) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&to, patience);
        let stream = stream.with_context(|| format!("dialling {to}"))?;
        stream.set_read_timeout(Some(patience))?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    fn send(&mut self, text: &str) -> Result<()> {
        Ok(self.0.get_mut().write_all(text.as_bytes())?)
    }

    /// The address of the pod at the other end.
    pub fn ask(&mut self) -> Result<IpAddr> {
        self.send("\n")?;
        let mut answer = String::new();
        self.0.read_line(&mut answer)?;
        (answer.trim().parse()).map_err(|_| anyhow!("the connection ended with {answer:?}"))
    }

    /// Asks as a load balancer asks a health-check NodePort.
    pub fn expect_healthy(mut self) -> Result<()> {
        self.send("GET / HTTP/1.0\r\n\r\n")?;
        let mut answer = String::new();
        self.0.read_to_string(&mut answer)?;
        ensure!(answer.split(' ').nth(1) == Some("200"), "{answer:?}");
        Ok(())
    }
}

/// A DNS client that keeps its source port, and never asks twice.
struct Resolver(UdpSocket);

impl Resolver {
    fn open(server: SocketAddr) -> Result<Self> {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        socket.connect(server)?;
        socket.set_read_timeout(Some(PODS_PATIENCE))?;
        Ok(Self(socket))
    }

    /// The address of the pod that answers.
    fn ask(&self) -> Result<IpAddr> {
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

pub type Poller<'a> = (String, Box<dyn FnMut() -> Result<()> + Send + 'a>);

/// Has each poller ask again and again, from before `work` until after it. None may fail once.
pub fn under_load<'a>(
    pollers: impl IntoIterator<Item = Poller<'a>>,
    pause: Duration,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut pollers = Vec::from_iter(pollers);
    for (name, ask) in &mut pollers {
        ask().with_context(|| format!("{name}, beforehand"))?;
    }
    let (start, is_over) = (Instant::now(), &AtomicBool::new(false));
    let poll = move |(name, mut ask): Poller<'a>| {
        let mut times = Vec::new();
        loop {
            let (asked, is_last) = (Instant::now(), is_over.load(Ordering::SeqCst));
            ask().with_context(|| format!("{name}, after {:.1?}", asked - start))?;
            times.push((asked.elapsed(), asked - start));
            if is_last {
                return anyhow::Ok((name, times));
            }
            thread::sleep(pause);
        }
    };
    let (outcome, ends) = thread::scope(|scope| {
        let threads: Vec<_> = pollers
            .into_iter()
            .map(|it| scope.spawn(move || poll(it)))
            .collect();
        let outcome = work();
        is_over.store(true, Ordering::SeqCst);
        let ends = threads
            .into_iter()
            .map(|it| it.join().expect("pollers never panic"));
        (outcome, ends.collect::<Vec<_>>())
    });
    let errors = outcome.as_ref().err().into_iter();
    let errors = errors.chain(ends.iter().filter_map(|end| end.as_ref().err()));
    let errors: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), errors.join("\n"));
    let requests = ends
        .iter()
        .flatten()
        .flat_map(|(name, times)| times.iter().map(move |it| (it, name)));
    let ((took, after), name) = requests.clone().max().context("nobody asked")?;
    println!(
        "  {} requests in {:.0?}, and none failed. The slowest took {took:.1?}: {name}, after {after:.0?}",
        requests.count(),
        start.elapsed(),
    );
    Ok(())
}
