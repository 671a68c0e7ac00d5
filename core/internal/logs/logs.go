package logs

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"goccl/core/internal/config"
)

var levels = map[config.Verbosity]zapcore.Level{
	config.Warn: zapcore.WarnLevel, config.Info: zapcore.InfoLevel, config.Trace: zapcore.DebugLevel,
}

// hostName asks the system each time, since a checkpoint may be restored on another host.
func hostName() string {
	name, _ := os.Hostname() // the line is still useful without it
	name, _, _ = strings.Cut(name, ".")
	return name
}

// noted holds the notes on settings that this process has logged.
var noted sync.Map

// New returns a logger, and logs the notes on its settings that this process has not logged yet. Loggers share the
// process's descriptors, so they need no closing.
func New(s config.Settings) *zap.Logger {
	c := &core{Level: levels[s.Debug], subsystems: s.Subsystems, stderr: standardError()}
	if s.DebugFile != "" {
		path := strings.NewReplacer("%%", "%", "%h", hostName(), "%p", strconv.Itoa(os.Getpid())).Replace(s.DebugFile)
		var err error
		c.file, err = logFile(path)
		if err != nil {
			text := fmt.Sprintf("NCCL_DEBUG_FILE=%q is ignored: %q", s.DebugFile, err)
			s.Notes = append(slices.Clip(s.Notes), config.Note{Warning: true, Text: text})
		}
	}
	// zap's own complaints would go to descriptor 2, and Go ends the process when that is a broken pipe.
	log := zap.New(c, zap.ErrorOutput(zapcore.AddSync(c.stderr)))
	for _, note := range s.Notes {
		level := zapcore.InfoLevel
		if note.Warning {
			level = zapcore.WarnLevel
		}
		if entry := log.Named("ENV").Check(level, note.Text); entry != nil {
			if _, again := noted.LoadOrStore(note, true); !again {
				entry.Write()
			}
		}
	}
	return log
}

// core writes entries for people to read. zap's encoders would escape the line breaks in an error.
type core struct {
	zapcore.Level
	subsystems config.Subsystems
	stderr     *sink
	file       *sink // nil without NCCL_DEBUG_FILE
	fields     []zapcore.Field
}

func (c *core) With(fields []zapcore.Field) zapcore.Core {
	child := *c
	child.fields = slices.Concat(c.fields, fields)
	return &child
}

func (c *core) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	name := subsystem(entry)
	if entry.Level >= zapcore.WarnLevel || c.Enabled(entry.Level) && (name == "" || c.subsystems.Has(name)) {
		return checked.AddCore(entry, c)
	}
	return checked
}

// Write never fails: there is nowhere left to report that.
func (c *core) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	text := format(entry, slices.Concat(c.fields, fields))
	if c.file != nil {
		_, _ = c.file.Write(text)
	}
	if c.file == nil || entry.Level >= zapcore.WarnLevel && !c.file.isSameFile(c.stderr) {
		_, _ = c.stderr.Write(text)
	}
	return nil
}

func (c *core) Sync() error { return nil } // nothing is buffered

// subsystem is the last name that the entry's logger was given.
func subsystem(entry zapcore.Entry) string {
	return strings.ToUpper(entry.LoggerName[strings.LastIndexByte(entry.LoggerName, '.')+1:])
}

// format puts the message's first line and the short fields on one line, and indents the rest below it.
func format(entry zapcore.Entry, fields []zapcore.Field) []byte {
	message, rest, _ := strings.Cut(strings.TrimPrefix(entry.Message, "goccl: "), "\n")
	line := fmt.Appendf(nil, "%s %s:%d goccl %s ",
		entry.Time.Format("2006-01-02 15:04:05.000"), hostName(), os.Getpid(), entry.Level.CapitalString())
	if name := subsystem(entry); name != "" {
		line = fmt.Appendf(line, "[%s] ", name)
	}
	line = append(line, message...)
	below := []string{rest}
	for _, field := range fields {
		values := zapcore.NewMapObjectEncoder()
		field.AddTo(values)
		delete(values.Fields, field.Key+"Verbose") // the stack of a wrapped error
		for _, key := range slices.Sorted(maps.Keys(values.Fields)) {
			switch text := fmt.Sprint(values.Fields[key]); {
			case strings.Contains(text, "\n"):
				below = append(below, key+": "+text)
			case text == "" || strings.Contains(text, " "):
				line = fmt.Appendf(line, " %s=%q", key, text)
			default:
				line = fmt.Appendf(line, " %s=%s", key, text)
			}
		}
	}
	for _, text := range below {
		for part := range strings.Lines(text) {
			line = append(append(line, "\n    "...), strings.TrimSuffix(part, "\n")...)
		}
	}
	return append(line, '\n')
}
