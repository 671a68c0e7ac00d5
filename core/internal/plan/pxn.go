package plan

// hostsAtOnce is how many hosts' blocks allToAllPXN has under way together.
const hostsAtOnce = 4

// allToAllPXN sends a block for another host through the rank of this host that has the receiver's index, as NCCL's PXN does. So
// traffic between hosts stays on its rail, and a rank talks to one rank of each host: 2 rounds for every few hosts, of 2B.
//
// Hosts swap their blocks in pairs. In place, a block has then left before the one that replaces it arrives.
func (m member) allToAllPXN(s *Schedule) {
	g := m.byHost
	hosts, own := len(g.teams), g.team[m.rank]
	least, most := g.sizes()
	s.Width, s.Depth = most, (hostsAtOnce+1)*most*((most+least-1)/least)
	s.Hops = (hosts + hostsAtOnce - 1) / hostsAtOnce
	s.LocalHops = s.Hops
	forwarded := 0
	for first := 0; first < hosts; first += hostsAtOnce {
		var partners []int
		for round := first; round < min(first+hostsAtOnce, hosts); round++ {
			partners = append(partners, (round+hosts-own)%hosts)
		}
		for _, host := range partners {
			m.sendToHost(s, host)
		}
		// A neighbour's blocks are taken in the order in which it has sent them, whether they are for this rank or not.
		for _, host := range partners {
			if host == own {
				m.receiveFromHost(s, host)
			} else {
				m.forwardToHost(s, host, &forwarded)
			}
		}
		for _, host := range partners {
			if host != own {
				m.receiveFromHost(s, host)
			}
		}
	}
}

// lastHop is the rank from which a block reaches its receiver.
func (g *grouping) lastHop(sender, receiver int) int {
	if g.team[sender] == g.team[receiver] {
		return sender
	}
	return g.delegate(g.team[sender], receiver)
}

func (m member) sendToHost(s *Schedule, host int) {
	for _, receiver := range m.byHost.teams[host] {
		switch through := m.byHost.lastHop(m.rank, receiver); {
		case receiver == m.rank:
			s.send(in(receiver), out(receiver))
		case through == m.rank:
			s.send(in(receiver), peer(receiver))
		default:
			s.send(in(receiver), Operand{Place: Peer, Index: through, Forwarded: true})
		}
	}
}

func (m member) forwardToHost(s *Schedule, host int, count *int) {
	g := m.byHost
	for _, receiver := range g.teams[host] {
		for _, sender := range g.teams[g.team[m.rank]] {
			if sender != m.rank && g.lastHop(sender, receiver) == m.rank {
				s.add(Copy, peer(*count), []Operand{{Place: Peer, Index: sender, Forwarded: true}}, peer(receiver))
				*count++
			}
		}
	}
}

// receiveFromHost takes first the blocks that come straight from their senders, since those were sent first.
func (m member) receiveFromHost(s *Schedule, host int) {
	for _, straight := range []bool{true, false} {
		for _, sender := range m.byHost.teams[host] {
			if through := m.byHost.lastHop(sender, m.rank); sender != m.rank && (through == sender) == straight {
				s.receive(through, out(sender))
			}
		}
	}
}
