// Package redisstore posts short notices in Redis. Ranks that are restored from a checkpoint use it to learn where rank 0 now is.
//
// A Store owns one client and its sockets. Start reading at Store.Post and Store.Await.
package redisstore
