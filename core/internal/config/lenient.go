package config

// NCCL starts with nearly any value in its variables, so job scripts are full of values that mean nothing, or not what
// their authors thought. A job that starts on NCCL must start on goccl. So where a setting's own parser refuses a value,
// goccl reads it as NCCL does, and warns.

import (
	"regexp"
	"strconv"
	"strings"
)

// ncclReading returns what NCCL makes of a value that goccl's parser has refused, written so that the parser takes it.
// An empty result means that NCCL ignores the value. starts is false if NCCL refuses it too, or the setting is not NCCL's.
func ncclReading(name, text string) (reading string, starts bool) {
	number := leadingInteger(text)
	switch name {
	case "NCCL_SHM_DISABLE", "NCCL_P2P_DISABLE":
		return switchText(number == 1), true
	case "NCCL_IB_DISABLE", "NCCL_PXN_DISABLE", "NCCL_LOCAL_REGISTER":
		return switchText(number != 0), true
	case "NCCL_COMM_BLOCKING":
		if number != 0 && number != 1 {
			return "", true
		}
		return switchText(number == 1), true
	case "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD":
		const beyondAnyUse = 1024
		return strconv.FormatInt(min(max(number, 0), beyondAnyUse), 10), true
	case "NCCL_P2P_LEVEL", "NCCL_NET_GDR_LEVEL":
		if text[0] < '0' || text[0] > '9' {
			return "", true
		}
		return levelOfNumber(uint64(number)).String(), true
	case "NCCL_ALGO", "NCCL_PROTO":
		return withoutEmptyEntries(text), true // an unknown name is still there, and is refused as in NCCL
	case "NCCL_SOCKET_IFNAME":
		names := withoutPortSuffixes(text)
		if len(names) < 2 {
			return "", true
		}
		return names, true
	case "NCCL_HOSTID":
		return text[:longestHostID], true
	case "NCCL_COMM_ID":
		return firstHostAndPort(text), true
	case RestoreTimeout:
		seconds := leadingDecimal.FindString(text)
		if value, _ := strconv.ParseFloat(seconds, 64); value == 0 {
			return "", true
		}
		return seconds, true
	default:
		return "", strings.HasPrefix(name, "NCCL_")
	}
}

var (
	cInteger       = regexp.MustCompile(`^[-+]?(0[xX][0-9a-fA-F]+|0[0-7]*|[0-9]+)`)
	leadingDecimal = regexp.MustCompile(`^[0-9]*\.?[0-9]+`)
)

// leadingInteger is C's strtoll with base 0: it reads as far as it can, and text with no number is 0.
func leadingInteger(text string) int64 {
	number, _ := strconv.ParseInt(cInteger.FindString(text), 0, 64) // an overflow gives the nearest value, as in C
	return number
}

func switchText(on bool) string {
	if on {
		return "1"
	}
	return "0"
}

// withoutEmptyEntries keeps what NCCL reads of each entry of NCCL_ALGO or NCCL_PROTO: its first two fields. It drops an
// entry that has no names, or rules out every protocol. NCCL starts with those, and fails only a call that is left nothing.
func withoutEmptyEntries(text string) string {
	var kept []string
	for entry := range strings.SplitSeq(text, ";") {
		fields := strings.FieldsFunc(entry, func(r rune) bool { return r == ':' })
		if len(fields) == 0 {
			continue
		}
		fields = fields[:min(len(fields), 2)]
		names, negated := splitList(strings.ToLower(fields[len(fields)-1]))
		named, err := bitsOf[uint8](names, protocols)
		if len(names) == 0 || negated && err == nil && named == allProtocols {
			continue
		}
		kept = append(kept, strings.Join(fields, ":"))
	}
	return strings.Join(kept, ";")
}

var portSuffix = regexp.MustCompile(`:[^,]*`)

// withoutPortSuffixes turns "eth0:1,eth1" into "eth0,eth1". A list that has no name left gives "".
func withoutPortSuffixes(text string) string {
	text = portSuffix.ReplaceAllString(text, "")
	if strings.Trim(text, "^=, ") == "" {
		return ""
	}
	return text
}

// looseAddress matches a host with no port, or with more text after its port.
var looseAddress = regexp.MustCompile(`^([\w.-]+)(?::([0-9]+)[^0-9].*)?$`)

// firstHostAndPort reads a loose address. NCCL's port for one that has none is -1, which as a TCP port is 65535.
func firstHostAndPort(text string) string {
	match := looseAddress.FindStringSubmatch(text)
	if match[2] == "" {
		return match[1] + ":65535"
	}
	return match[1] + ":" + match[2]
}
