package control

import (
	"encoding/hex"
	"slices"
	"testing"
	"time"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
)

func mustContacts(t *testing.T, homes []*process) (contacts []string) {
	t.Helper()
	for _, location := range homes {
		contact, err := location.newContact(testSettings)
		if err != nil {
			t.Fatal(err)
		}
		contacts = append(contacts, contact)
	}
	return contacts
}

func joinByContacts(t *testing.T, location *process, contacts []string, rank int, token config.Secret, limit time.Duration) (*Group, error) {
	p := params(rank, len(contacts))
	p.Settings.Token, p.Settings.InitTimeout = token, limit
	m, err := location.openContacts(t.Context(), contacts, rank, p.Settings)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	return location.joinAt(t.Context(), m, p)
}

// brief is the init timeout of a rank that is expected to be refused.
const brief = 300 * time.Millisecond

func TestOnlyTheMakersOfTheContactsJoin(t *testing.T) {
	for _, token := range []config.Secret{"", "open sesame"} {
		noLeaks(t)
		homes := processes(2)
		contacts := mustContacts(t, homes)
		each(2, func(rank int) {
			if rank == 1 {
				tryAsAReader(t, homes[0], contacts, token)
			}
			g, err := joinByContacts(t, homes[rank], contacts, rank, token, patience)
			if err != nil {
				t.Error(err)
				return
			}
			if string(g.Member(1-rank).PeerInfo) != string(params(1-rank, 2).PeerInfo) {
				t.Errorf("rank %d met %+v", rank, g.Member(1-rank))
			}
			_, err = joinByContacts(t, homes[rank], contacts, rank, token, patience)
			wantError(t, err, fault.InvalidUsage, "used already")
			g.Leave([]byte("bye"))
		})
	}
}

// tryAsAReader uses the list in each way that could lead into the job, while rank 0 waits for rank 1.
func tryAsAReader(t *testing.T, rankZero *process, contacts []string, token config.Secret) {
	eventually(func() (waiting bool) {
		inspect(rankZero, func(n *node) { waiting = len(n.pairs) > 0 })
		return waiting
	})
	reader := &process{}
	_, err := joinByContacts(t, reader, contacts, 1, token, brief)
	wantError(t, err, fault.InvalidUsage, "not made by this process")

	own := mustContacts(t, []*process{reader})
	_, err = joinByContacts(t, reader, []string{contacts[0], own[0]}, 1, token, brief)
	wantError(t, err, fault.Timeout, "did not admit")

	data, _ := hex.DecodeString(contacts[0])
	_, err = reader.join(t.Context(), makeID(plainVersion, ID(data).random(), ID(data).endpoint()), params(1, 2))
	wantError(t, err, fault.InvalidUsage, "used already")
}

// Someone who can change the list puts their own contact in the place of either rank.
func TestAChangedListOfContactsIsNoUseWithoutTheToken(t *testing.T) {
	noLeaks(t)
	for _, tokens := range [][]config.Secret{{"open sesame", ""}, {"", "open sesame"}, {"open sesame", "a guess"}} {
		homes := processes(2)
		contacts := mustContacts(t, homes)
		each(2, func(rank int) {
			_, err := joinByContacts(t, homes[rank], contacts, rank, tokens[rank], brief)
			wantError(t, err, fault.Timeout)
		})
		abandon(homes[0])
	}
}

func TestBadContacts(t *testing.T) {
	noLeaks(t)
	homes := processes(2)
	contacts := mustContacts(t, homes)
	id := mustID(t, homes[0])
	for _, bad := range []string{"", "not hexadecimal", contacts[0][2:], "00" + contacts[0][2:], hex.EncodeToString(id[:])} {
		_, err := joinByContacts(t, homes[1], slices.Concat([]string{bad}, contacts[1:]), 1, "", patience)
		wantError(t, err, fault.InvalidArgument, "rank 0's contact")
	}
	abandon(homes[0])
	homes[0].allNodes()[0].awaitStopped()
	_, err := joinByContacts(t, homes[1], contacts, 1, "", patience)
	wantError(t, err, fault.RankLost, "nothing serves rank 0's contact")
}
